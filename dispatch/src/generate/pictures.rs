//! Pictures in prompts. The tower runs on a picture only when its rows are about to, so a saved prefix spares that too.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use hipc_ir::encoder::TwoWay;
use hipc_ir::format::Weights;
use hipc_ir::graph::Graph;
use hipc_ir::tape::{Key, digest};
use sha2::{Digest, Sha256};

use super::turns::Turn;
use super::{Ending, Request, Running, Scheduler};
use crate::picture::seen_floats;
use crate::state::{MARK, PictureRows};
use crate::weights_hash::hash_weights;
use crate::{Compiler, Encoder, Error, Input, Picture, Result, Settings, Target};

/// A picture, with the position of its first row in a prompt. The prompt's tokens there are ignored.
#[derive(Clone)]
pub struct PlacedPicture {
    pub start: usize,
    pub picture: Arc<Picture>,
}

/// A tower that is loaded when it is first needed.
pub struct LazyTower {
    graph: Arc<Graph>,
    weights: Arc<dyn Weights>,
    settings: Settings,
    loaded: Option<Encoder>,
    /// Differs between any two towers that may make other rows of one picture.
    identity: OnceCell<String>,
}

impl LazyTower {
    /// `settings` are as for [`Encoder::new`].
    pub fn new(graph: Arc<Graph>, weights: Arc<dyn Weights>, settings: Settings) -> Self {
        Self { graph, weights, settings, loaded: None, identity: OnceCell::new() }
    }

    fn encoder(&mut self) -> Result<&mut Encoder> {
        if self.loaded.is_none() {
            tracing::info!("loading the tower");
            self.loaded = Some(Encoder::new(self.graph.clone(), self.weights.clone(), &self.settings, &|_, _| {})?);
        }
        Ok(self.loaded.as_mut().expect("it has been loaded"))
    }

    /// The first call reads every weight.
    fn identity(&self) -> Result<&str> {
        if let Some(known) = self.identity.get() {
            return Ok(known);
        }
        let compiler = Compiler::new(self.graph.clone(), &*self.weights, Target::Cpu, self.settings.lowering);
        let tape = compiler.tape(Key::serving(1, 1, false))?.hash(&self.graph);
        let pieces = hash_weights(&self.graph, &*self.weights, &AtomicBool::new(false));
        Ok(self.identity.get_or_init(|| digest(&(tape, pieces))))
    }
}

/// What stands for a picture's rows among a sequence's tokens. Prefixes are compared and named by those alone, in memory
/// and on disk.
fn marks(tower_identity: &str, picture: &Picture) -> impl Iterator<Item = u32> + use<> {
    let subject = format!("{tower_identity} {}x{} ", picture.width, picture.height);
    let digest = Sha256::new().chain_update(subject).chain_update(&picture.rgb).finalize();
    let words = Vec::from_iter(digest.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)));
    words.into_iter().cycle().map(|word| MARK | word >> 2)
}

impl Scheduler {
    /// From now on, requests may have pictures. The engine's graph takes this tower's rows.
    pub fn see_with(&mut self, tower: LazyTower) {
        self.tower = Some(tower);
    }

    /// Puts marks in place of the tokens at a request's pictures, and gives their rows. It refuses any that do not fit.
    pub(super) fn mark_pictures(&self, request: &mut Request) -> Result<Vec<PictureRows>> {
        let mut all = Vec::<PictureRows>::new();
        for PlacedPicture { start, picture } in &request.pictures {
            let (Some(sight), Some(tower)) = (&self.engine.compiler().graph.sight, &self.tower) else {
                return Err(Error::Usage("this model has been loaded without a tower, so it takes no image".into()));
            };
            picture.check(&sight.tower)?;
            let rows = picture.rows(&sight.tower, *start);
            let is_in_order = all.last().is_none_or(|earlier| earlier.positions().end <= *start);
            let tokens = request.prompt.get_mut(rows.positions());
            let (Some(tokens), true) = (tokens, is_in_order) else {
                return Err(Error::Usage("the prompt has no rows for one of its pictures".into()));
            };
            if self.is_two_way() && tokens.len() > self.engine.batch_rows() {
                let most = self.engine.batch_rows();
                return Err(Error::Usage(format!("a picture has {} rows, and a batch only {most}", tokens.len())));
            }
            // Only a prefix on disk can meet another tower.
            let identity = if self.disk.is_some() { tower.identity()? } else { "" };
            tokens.iter_mut().zip(marks(identity, picture)).for_each(|(token, mark)| *token = mark);
            all.push(rows);
        }
        if request.scores_prompt && !all.is_empty() {
            return Err(Error::Usage("a prompt that has images cannot be scored".into()));
        }
        Ok(all)
    }

    fn is_two_way(&self) -> bool {
        self.engine.compiler().graph.sight.as_ref().is_some_and(|sight| sight.tower.two_way != TwoWay::None)
    }

    /// Where a turn over these `positions` may end. Rows that see each other must run together, so it stops before such a
    /// picture, or goes on to the end of the one that it starts with.
    ///
    /// Other requests wait for the tower, so where there may be some, a turn has at most one picture.
    pub(super) fn end_between_pictures(&self, running: &Running, mut positions: Range<usize>) -> usize {
        let mut ahead = running.job.pictures.iter().filter(|picture| picture.start >= positions.start);
        if let Some(second) = ahead.nth(1)
            && self.capacity.running > 1
        {
            positions.end = positions.end.min(second.start);
        }
        let is_cut = |rows: &Range<usize>| rows.start < positions.end && positions.end < rows.end;
        let cut = running.job.pictures.iter().map(|picture| picture.positions()).find(is_cut);
        match cut {
            Some(rows) if self.is_two_way() && rows.start > positions.start => rows.start,
            Some(rows) if self.is_two_way() => rows.end,
            _ => positions.end,
        }
    }

    /// Gives each turn's sequence the tower's rows for its pictures. A request for which that fails ends.
    pub(super) fn show_pictures(&mut self, turns: &[Turn]) -> Vec<Ending> {
        let failed = |turn: &Turn| Some(Ending { at: turn.at, outcome: Err(self.show(turn).err()?) });
        turns.iter().filter_map(failed).collect()
    }

    fn show(&mut self, turn: &Turn) -> Result<()> {
        let Running { job, sequence, .. } = &self.running[turn.at];
        let known = self.engine.length(sequence);
        let is_due = |(rows, _): &(&PictureRows, _)| {
            let is_in_turn = rows.start < known + turn.tokens.len() && known < rows.positions().end;
            is_in_turn && self.engine.state.given(sequence.0, rows.start).is_none()
        };
        let due = Vec::from_iter(job.pictures.iter().zip(&job.request.pictures).filter(is_due));
        let (Some(tower), false) = (&mut self.tower, due.is_empty()) else { return Ok(()) };
        let inputs = Vec::from_iter(due.iter().map(|(_, placed)| Input::Picture(&placed.picture)));
        for ((&rows, _), vectors) in due.into_iter().zip(tower.encoder()?.encode(&inputs)?) {
            let floats = seen_floats(&self.engine.compiler().graph, rows, &vectors);
            self.engine.state.give(sequence.0, rows.start, floats);
            self.totals.pictures += 1;
        }
        Ok(())
    }
}
