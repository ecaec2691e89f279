//! Loads a sharded model: each rank's thread opens its own device, and reads its own part of the weights.

use std::sync::Arc;

use hipc_ir::DeviceId;
use hipc_ir::format::Weights;
use hipc_ir::graph::shard::RankWeights;
use hipc_ir::tape::Verified;

use super::cards::{Kind, present, tune_as_kept};
use super::{Loader, Resident, state_size};
use crate::device::{Description, Device};
use crate::executor::{Crew, Executor, Hand, Ranks, StateSize, TapeExecutor};
use crate::fit::{Fit, Search};
use crate::room::Room;
use crate::self_check::SelfCheck;
use crate::{Error, Progress, Result, Settings};

/// All that a rank's thread needs to load its part.
struct Order {
    kind: Kind,
    /// Each rank's device.
    numbers: Vec<usize>,
    fit: Fit,
    weights: Arc<dyn Weights>,
    /// With one rank's share of the threads.
    settings: Settings,
    graph_nodes: usize,
    tapes: Arc<Vec<Verified>>,
    size: StateSize,
}

impl Order {
    fn weights(&self, rank: usize) -> Arc<dyn Weights> {
        let sharded = self.fit.compiler.sharded.clone().expect("the options have several ranks");
        Arc::new(RankWeights { sharded, rank, whole: self.weights.clone() })
    }

    fn load(&self, rank: usize, progress: Progress) -> Result<TapeExecutor> {
        let Self { fit, settings, .. } = self;
        let weights = self.weights(rank);
        let mut device = self.kind.open(self.numbers[rank], &fit.compiler.graph, &weights, settings)?;
        tune_as_kept(&mut *device, &fit.compiler, settings);
        TapeExecutor::new(vec![device], fit, &weights, settings, &[self.graph_nodes], progress)
    }

    /// Each rank checks its own card, before it has joined the others.
    fn check_and_furnish(&self, rank: usize, executor: &mut TapeExecutor, progress: Progress) -> Result<()> {
        let Self { fit, settings, tapes, .. } = self;
        if settings.self_check && !tapes.is_empty() {
            let check = SelfCheck::plan(DeviceId::MAIN, executor.main_device(), &fit.compiler, settings, tapes)?;
            let way = check.run(executor, &self.weights(rank), progress)?;
            executor.set_launching(way);
        }
        executor.furnish(&fit.shares, &self.size)
    }
}

/// Every rank computes the norms and the routers for itself. Unless all get the same bits, they could choose other experts.
fn refuse_unlike_cards(numbers: &[usize], devices: &[Box<dyn Device>]) -> Result<()> {
    let kind = |Description { target, tuning, .. }: Description| (target, tuning.map(|tuning| tuning.card));
    let Some(other) = devices.iter().position(|device| kind(device.description()) != kind(devices[0].description()))
    else {
        return Ok(());
    };
    let [first, other] = [0, other].map(|rank| {
        let Description { name, tuning, .. } = devices[rank].description();
        let multiprocessors = tuning.map_or(0, |tuning| tuning.card.multiprocessors);
        format!("GPU {} is {name} with {multiprocessors} multiprocessors", numbers[rank])
    });
    Err(Error::Device(format!(
        "--tensor-parallel needs cards of one kind, but {first} and {other}: --gpus alone takes any"
    )))
}

impl Loader<'_> {
    fn numbers_of_ranks(&self, kind: Kind) -> Result<Vec<usize>> {
        let ranks = self.settings.lowering.ranks;
        let mut numbers = kind.numbers(self.settings)?;
        if numbers.len() < ranks {
            return Err(Error::Device(format!("{ranks} ranks need {ranks} GPUs, and {}", present(numbers.len()))));
        }
        numbers.truncate(ranks);
        Ok(numbers)
    }

    pub(super) fn by_ranks(&self, kind: Kind) -> Result<Resident> {
        let numbers = self.numbers_of_ranks(kind)?;
        let threads = self.settings.threads.div_ceil(numbers.len());
        let settings = Settings { threads, ..self.settings.clone() };
        // These only tell what the cards have, and keep their contexts open for the ranks' threads.
        let open = |&number: &usize| {
            kind.open(number, self.graph, self.weights, &settings).map_err(|error| error.about_gpu(number))
        };
        let mut devices = numbers.iter().map(open).collect::<Result<Vec<_>>>()?;
        refuse_unlike_cards(&numbers, &devices)?;
        let Description { name, target, needs_exact, .. } = devices[0].description();
        let compiler = self.compiler(target, needs_exact);
        let kept_tuning = tune_as_kept(&mut *devices[0], &compiler, &settings);

        let called = |number: usize| if kind == Kind::Cpu { format!("rank {number}") } else { format!("GPU {number}") };
        let mut rooms = Vec::new();
        for (device, &number) in devices.iter().zip(&numbers) {
            let mut room = Room::of(&**device, number, &compiler, &settings)?;
            room.name = called(number);
            rooms.push(room);
        }
        // All ranks hold as much, so the fullest card decides.
        rooms.sort_by_key(|room| room.available);
        let search =
            Search { compiler: &compiler, settings: &settings, usual_rows: compiler.batch_rows(), rooms: &rooms[..1] };
        let fit = search.find()?.fit;
        let state = self.state(&fit);
        let order = Arc::new(Order {
            kind,
            numbers: numbers.clone(),
            weights: self.weights.clone(),
            graph_nodes: rooms[0].graph_nodes,
            tapes: Arc::new(self.tapes_to_prepare(&fit)?),
            size: state_size(&fit, &state),
            fit: fit.clone(),
            settings,
        });

        let names = numbers.iter().copied().map(called).collect();
        let crew = Crew::start(names, self.settings.collective_timeout, kind == Kind::Cuda)?;
        let own = order.clone();
        crew.apart(self.progress, move |hand| {
            own.load(hand.rank, hand.progress).map(|executor| hand.install(executor))
        })?;
        drop(devices);
        if !order.tapes.is_empty() {
            Ranks::compile_once(&crew, &order.tapes, self.progress)?;
        }
        let own = order.clone();
        crew.apart(self.progress, move |hand| {
            let Hand { rank, progress, .. } = *hand;
            own.check_and_furnish(rank, hand.executor(), progress)
        })?;
        let mut executor = Ranks::join(crew, fit.compiler.clone(), order.size.table_words)?;
        executor.prepare(&Vec::from_iter(order.tapes.iter().map(|tape| tape.key)))?;
        Ok(Resident {
            executor: Box::new(executor),
            state,
            name: format!("{} ranks of {name}", numbers.len()),
            kept_tuning,
            host_cache_bytes: fit.host_cache_bytes(),
            gpu_bytes: fit.gpu_bytes(),
            first_gpu: numbers[0],
            compiler: fit.compiler,
        })
    }
}
