//! Loads a model that has one rank: on one device, or with its layers on several cards and perhaps the host.

use std::time::Instant;

use hipc_ir::DeviceId;

use super::cards::{Kind, tune_as_kept};
use super::{Loader, Resident, state_size};
use crate::device::Device;
use crate::executor::{Executor, Launching, TapeExecutor};
use crate::fit::{Found, Search};
use crate::room::Room;
use crate::self_check::SelfCheck;
use crate::{Compiler, Gpus, Result, Stage, warn};

/// A device that is open.
struct Card {
    number: usize,
    device: Box<dyn Device>,
}

/// What the open cards offer a model.
struct Offered {
    /// For the first card alone.
    compiler: Compiler,
    rooms: Vec<Room>,
}

impl Loader<'_> {
    fn offered(&self, cards: &[Card]) -> Result<Offered> {
        let needs_exact = cards.iter().any(|card| card.device.description().needs_exact);
        let compiler = self.compiler(cards[0].device.description().target, needs_exact);
        let mut rooms = Vec::new();
        for card in cards {
            let mut room = Room::of(&*card.device, card.number, &compiler, self.settings)?;
            if cards.len() > 1 {
                room.name = format!("GPU {}", card.number);
            }
            rooms.push(room);
        }
        Ok(Offered { compiler, rooms })
    }

    fn search<'a>(&'a self, Offered { compiler, rooms }: &'a Offered) -> Search<'a> {
        Search { compiler, settings: self.settings, usual_rows: compiler.batch_rows(), rooms }
    }

    /// An open GPU has less memory for other programs, so by default each further one is opened only if the model needs it. Only
    /// one that was named must be usable.
    fn open_cards(&self, kind: Kind) -> Result<Vec<Card>> {
        let gpus = &self.settings.gpus;
        let numbers = kind.numbers(self.settings)?;
        // The emulated cards have the host's memory between them, so another would add none.
        let most = if kind == Kind::Emulated && *gpus == Gpus::Needed { 1 } else { numbers.len() };
        let mut cards = Vec::new();
        let mut failures = Vec::new();
        for &number in &numbers[..most] {
            if *gpus == Gpus::Needed && !cards.is_empty() && self.search(&self.offered(&cards)?).cards_suffice()? {
                break;
            }
            match kind.open(number, self.graph, self.weights, self.settings) {
                Ok(device) => cards.push(Card { number, device }),
                Err(error) if matches!(gpus, Gpus::These(_)) => return Err(error.about_gpu(number)),
                Err(error) => failures.push((number, error)),
            }
        }
        if cards.is_empty() {
            return Err(failures.remove(0).1);
        }
        for (number, error) in failures {
            warn(format_args!("GPU {number} cannot be used: {error}"));
        }
        Ok(cards)
    }

    pub(super) fn by_layers(&self, kind: Kind) -> Result<Resident> {
        let Self { settings, weights, progress, .. } = *self;
        let cards = self.open_cards(kind)?;
        let offered = self.offered(&cards)?;
        let Found { fit, taken } = self.search(&offered).find()?;
        let graph_nodes = Vec::from_iter(taken.iter().map(|&card| offered.rooms[card].graph_nodes));
        let first_gpu = cards[taken[0]].number;
        let used = cards.into_iter().enumerate().filter(|(card, _)| taken.contains(card));
        let mut devices = Vec::from_iter(used.map(|(_, card)| card.device));
        let mut kept =
            Vec::from_iter(devices.iter_mut().map(|device| tune_as_kept(&mut **device, &offered.compiler, settings)));

        let tapes = self.tapes_to_prepare(&fit)?;
        let mut checks = Vec::new();
        if settings.self_check && !tapes.is_empty() {
            for (card, device) in (0..).map(DeviceId).zip(&devices) {
                checks.push(SelfCheck::plan(card, &**device, &fit.compiler, settings, &tapes)?);
            }
        }
        if fit.shares.len() > devices.len() {
            devices.push(Kind::Cpu.open(0, self.graph, weights, settings)?);
        }
        let mut name = Vec::from_iter(devices.iter().map(|device| device.description().name)).join(" and ");
        if devices.len() > 1 {
            name += &format!(": {}", fit.compiler.placement());
        }

        let mut executor = TapeExecutor::new(devices, &fit, weights, settings, &graph_nodes, progress)?;
        let mut way = Launching::asked(settings, &fit.compiler);
        for check in checks {
            way = way.within(check.run(&mut executor, weights, progress)?);
        }
        executor.set_launching(way);
        let state = self.state(&fit);
        executor.furnish(&fit.shares, &state_size(&fit, &state))?;
        if !tapes.is_empty() {
            let started = Instant::now();
            Stage::Compiling.go_through(&tapes, progress, |tape| executor.compile(tape))?;
            executor.bind_all(tapes)?;
            tracing::info!("bound {} tape(s) in {:.0?}", executor.ready_keys().len(), started.elapsed());
        }
        Ok(Resident {
            executor: Box::new(executor),
            state,
            name,
            kept_tuning: kept.swap_remove(DeviceId::MAIN.0),
            host_cache_bytes: fit.host_cache_bytes(),
            gpu_bytes: fit.gpu_bytes(),
            first_gpu,
            compiler: fit.compiler,
        })
    }
}
