//! Works out which files are a model's own. That reads every weight, so it is done beside the first requests.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use hipc_ir::TensorId;
use hipc_ir::format::{Row, Weights};
use rayon::prelude::*;
use twox_hash::XxHash3_128;

use super::format::VERSION;
use super::name::Owner;
use crate::engine::unchanged;
use crate::{Compiler, Engine, Error, Result, warn};

/// A thread hashes about so many weights at a time, and then gives their pages back.
const PIECE_WEIGHTS: usize = 1 << 22;
/// Lowering recurses.
const STACK_BYTES: usize = 16 << 20;

/// What is known of a model's owner.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Answer {
    NotYet,
    Known(Owner),
    /// The model then has no files.
    Failed,
}

/// The hashing of one model. Dropping it stops its threads.
pub(super) struct Hashing {
    answer: Answer,
    outcome: Receiver<Result<Owner>>,
    is_abandoned: Arc<AtomicBool>,
}

/// All that the contents of a model's pages and states depend on, but for their tokens.
struct Subject {
    /// The release, the kind of device, and how a sequence is divided among files.
    circumstances: String,
    compiler: Compiler,
    /// As the engine reads them, so with adapters and after any rounding at load.
    weights: Arc<dyn Weights>,
    is_abandoned: Arc<AtomicBool>,
}

/// Some rows of a tensor.
struct Piece {
    tensor: TensorId,
    rows: Range<usize>,
}

impl Hashing {
    pub fn start(engine: &Engine, block_tokens: usize) -> Result<Self> {
        let release = env!("CARGO_PKG_VERSION");
        let devices = engine.executor.identity()?;
        let pools = engine.state.pools_in_blocks();
        let drafts = engine.state.shape.drafts;
        let is_abandoned = Arc::<AtomicBool>::default();
        let subject = Subject {
            circumstances: format!("{VERSION} {release} {devices} {block_tokens} {pools:?} {drafts:?}"),
            compiler: engine.compiler().clone(),
            weights: engine.weights.clone(),
            is_abandoned: is_abandoned.clone(),
        };
        let workers = rayon::ThreadPoolBuilder::new().num_threads(engine.threads).stack_size(STACK_BYTES);
        // Without a handler, a panic there would end the process.
        let workers = workers.panic_handler(drop).build();
        let workers = workers.map_err(|error| Error::Device(format!("cannot start to hash the weights: {error}")))?;
        let (report, outcome) = mpsc::channel();
        // The pool lasts until this is done.
        workers.spawn(move || _ = report.send(subject.owner()));
        Ok(Self { answer: Answer::NotYet, outcome, is_abandoned })
    }

    /// Waits no longer than `patience`.
    pub fn answer(&mut self, patience: Duration) -> Answer {
        if self.answer != Answer::NotYet {
            return self.answer;
        }
        self.answer = match self.outcome.recv_timeout(patience) {
            Ok(Ok(owner)) => Answer::Known(owner),
            Ok(Err(error)) => {
                warn(format_args!("no prefix will be kept on disk: {error}"));
                Answer::Failed
            }
            Err(RecvTimeoutError::Disconnected) => Answer::Failed,
            Err(RecvTimeoutError::Timeout) => Answer::NotYet,
        };
        self.answer
    }
}

impl Drop for Hashing {
    fn drop(&mut self) {
        self.is_abandoned.store(true, Relaxed);
    }
}

impl Subject {
    fn owner(&self) -> Result<Owner> {
        let started = Instant::now();
        let (tapes, pieces) = rayon::join(|| self.compiler.family_hash(), || self.hash_weights());
        let pieces = pieces.ok_or_else(|| Error::Usage("the model has been unloaded".into()))?;
        unchanged(&*self.weights)?;
        let mut hasher = XxHash3_128::new();
        hasher.write(self.circumstances.as_bytes());
        hasher.write(tapes?.as_bytes());
        hasher.write(bytemuck::cast_slice(&pieces));
        tracing::info!("hashed the weights and the tapes in {:.0?}", started.elapsed());
        Ok(Owner(hasher.finish_128()))
    }

    /// A digest of each piece, unless nobody wants them any more. The pieces do not depend on the count of threads.
    fn hash_weights(&self) -> Option<Vec<u128>> {
        let mut pieces = Vec::new();
        for (id, tensor) in (0..).map(TensorId).zip(&self.compiler.graph.tensors) {
            let step = PIECE_WEIGHTS.div_ceil(tensor.columns().max(1));
            for first in (0..tensor.rows()).step_by(step) {
                pieces.push(Piece { tensor: id, rows: first..tensor.rows().min(first + step) });
            }
        }
        let hash = |piece| if self.is_abandoned.load(Relaxed) { None } else { Some(self.hash_piece(piece)) };
        pieces.into_par_iter().map(hash).collect()
    }

    fn hash_piece(&self, Piece { tensor, rows }: Piece) -> u128 {
        let mut hasher = XxHash3_128::new();
        let mut row = Row::default();
        for at in rows.clone() {
            // A reader need not set what its format lacks.
            row.clear();
            self.weights.read(tensor, at, &mut row);
            let Row { codes, scales, biases, row_scale } = &row;
            for plane in [codes, &scales.groups, &scales.outer, &biases.groups, &biases.outer] {
                hasher.write(plane);
            }
            hasher.write(&row_scale.to_le_bytes());
        }
        self.weights.release(tensor, rows);
        hasher.finish_128()
    }
}
