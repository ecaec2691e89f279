//! Works out which files are a model's own. That reads every weight, so it is done beside the first requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use hipc_ir::format::Weights;
use twox_hash::XxHash3_128;

use super::format::VERSION;
use super::name::Owner;
use crate::engine::unchanged;
use crate::weights_hash::hash_weights;
use crate::{Compiler, Engine, Error, Result, warn};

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
        let of_weights = || hash_weights(&self.compiler.graph, &*self.weights, &self.is_abandoned);
        let (tapes, pieces) = rayon::join(|| self.compiler.family_hash(), of_weights);
        let pieces = pieces.ok_or_else(|| Error::Usage("the model has been unloaded".into()))?;
        unchanged(&*self.weights)?;
        let mut hasher = XxHash3_128::new();
        hasher.write(self.circumstances.as_bytes());
        hasher.write(tapes?.as_bytes());
        hasher.write(bytemuck::cast_slice(&pieces));
        tracing::info!("hashed the weights and the tapes in {:.0?}", started.elapsed());
        Ok(Owner(hasher.finish_128()))
    }
}
