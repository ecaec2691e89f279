//! How a model is made to fit: a smaller cache first, and then the host's help.

use hipc_ir::DeviceId;
use hipc_ir::lower::Placement;

use super::deal::{Deal, Offer};
use super::{Fit, Footprint};
use crate::room::Room;
use crate::{Compiler, Error, Gpus, Result, Settings, size, warn};

/// A model that fits the cards which it is on.
pub(crate) struct Found {
    pub fit: Fit,
    /// Each of those cards' places among the rooms.
    pub taken: Vec<usize>,
}

/// The search for a placement that leaves no card more than it has room for.
pub(crate) struct Search<'a> {
    /// It has one card, and the placement that was asked for.
    pub compiler: &'a Compiler,
    pub settings: &'a Settings,
    pub usual_rows: usize,
    /// One for each card that may be used.
    pub rooms: &'a [Room],
}

impl Search<'_> {
    /// Whether the cards need no more help from the host than was asked for.
    pub fn cards_suffice(&self) -> Result<bool> {
        Ok(self.fits(&self.placed(self.compiler.options.placement)?))
    }

    /// Refuses a model that cannot be made to fit.
    pub fn find(&self) -> Result<Found> {
        let Self { compiler, settings, .. } = *self;
        let asked = compiler.options.placement;
        let mut found = self.placed(asked)?;
        let may_move = !compiler.target.is_host() && settings.lowering.placement.main_layers.is_none();
        let may_move = may_move && compiler.sharded.is_none() && settings.neighbours.is_none();
        if may_move && !self.fits(&found) {
            let Some(helped) = self.with_the_hosts_help()? else {
                return Err(Error::Memory { needed: self.needed()?, room: self.all_rooms() });
            };
            found = helped;
        }
        self.settle(&mut found)?;

        let chosen = found.fit.compiler.options.placement;
        let cards = if settings.gpus == Gpus::Needed { asked.cards } else { chosen.cards };
        if chosen != (Placement { cards, ..asked }) {
            let needed = size(self.needed()?.total());
            let chosen = found.fit.compiler.placement();
            warn(format_args!("the model needs {needed}, and {}: it runs with {chosen}", self.all_rooms()));
        }
        Ok(found)
    }

    /// What the model takes of the cards together, with the placement that was asked for.
    fn needed(&self) -> Result<Footprint> {
        Ok(self.on_one_card(self.compiler.options.placement)?.footprint(DeviceId::MAIN))
    }

    fn all_rooms(&self) -> String {
        let [only] = self.rooms else {
            let each = self
                .rooms
                .iter()
                .map(|room| format!("{} of the {} free on {}", size(room.available), size(room.free), room.name));
            return format!("hipc may take {}", Vec::from_iter(each).join(", "));
        };
        only.to_string()
    }

    /// Sizes the cache for every device, and fails if one has too little room even so.
    fn settle(&self, Found { fit, taken }: &mut Found) -> Result<()> {
        let settings = self.settings;
        let mut rooms = Vec::from_iter(taken.iter().map(|&card| self.rooms[card].clone()));
        if fit.shares.len() > rooms.len() {
            rooms.push(rooms[0].beside(fit.footprint(DeviceId::MAIN).total()));
        }
        let mut spare_rooms = rooms.clone();
        if !fit.compiler.target.is_host() {
            spare_rooms[0].available = rooms[0].available.saturating_sub(settings.later_bytes);
            fit.squeeze(DeviceId::MAIN, spare_rooms[0].available, settings);
        }
        for (device, room) in (0..).map(DeviceId).zip(&rooms) {
            if !fit.squeeze(device, room.available, settings) {
                return Err(Error::Memory { needed: fit.footprint(device), room: room.to_string() });
            }
            tracing::info!("{} will hold {}", room.name, fit.footprint(device));
        }
        if settings.spare_sequences {
            fit.add_spare_sequences(&spare_rooms);
        }
        Ok(())
    }

    /// The model as if the cards were one, with its cache made as small as it must be or can be.
    fn on_one_card(&self, placement: Placement) -> Result<Fit> {
        let compiler = self.compiler.placed(placement, &[self.rooms[0].card]);
        let mut fit = Fit::new(compiler, self.settings, self.usual_rows)?;
        let scratch_of_others = (self.rooms.len() as u64 - 1) * fit.scratch;
        let available = self.rooms.iter().map(|room| room.available).sum::<u64>().saturating_sub(scratch_of_others);
        fit.squeeze(DeviceId::MAIN, available, self.settings);
        Ok(fit)
    }

    /// The same, dealt out to the cards.
    fn placed(&self, placement: Placement) -> Result<Found> {
        let fit = self.on_one_card(placement)?;
        if self.rooms.len() == 1 {
            return Ok(Found { fit, taken: vec![0] });
        }
        let offers = Vec::from_iter(self.rooms.iter().map(|room| Offer { card: room.card, bytes: room.available }));
        let Deal { compiler, taken } = fit.deal(&offers);
        let mut fit = Fit::new(compiler, self.settings, self.usual_rows)?;
        for (device, &card) in (0..).map(DeviceId).zip(&taken) {
            fit.squeeze(device, self.rooms[card].available, self.settings);
        }
        Ok(Found { fit, taken })
    }

    fn fits(&self, Found { fit, taken }: &Found) -> bool {
        (0..)
            .map(DeviceId)
            .zip(taken)
            .all(|(device, &card)| fit.footprint(device).total() <= self.rooms[card].available)
    }

    /// The host takes the tables, then the experts too, and then as few layers as will do.
    fn with_the_hosts_help(&self) -> Result<Option<Found>> {
        let graph = &self.compiler.graph;
        let tables = Placement { host_tables: true, ..self.compiler.options.placement };
        let experts = Placement { host_experts: true, ..tables }.for_graph(graph);
        for placement in [tables, experts] {
            let found = self.placed(placement)?;
            if self.fits(&found) {
                return Ok(Some(found));
            }
        }
        let mut best = None;
        let mut untried = 0..graph.layer_ends().len();
        while !untried.is_empty() {
            let middle = (untried.start + untried.end) / 2;
            let found = self.placed(Placement { main_layers: Some(middle), ..experts })?;
            if self.fits(&found) {
                untried.start = middle + 1;
                best = Some(found);
            } else {
                untried.end = middle;
            }
        }
        Ok(best)
    }
}
