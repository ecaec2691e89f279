//! Prepares requests within limits on CPU time and memory, and only for as long as their clients wait.
//!
//! There are two stages: the prompt, and any schema. Work first gets a short turn in its stage. If it needs more, it starts
//! again in a second lane, so that cheap requests do not wait for the whole of costly ones.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use hipc_confine::{Done, Limits, Stopped};
use hipc_dispatch::Constraint;
use hipc_runtime::Ask;
use hipc_text::Grammar;
use tokio::sync::Semaphore;

use super::Model;
use super::chat::enforced_field;
use super::error::{ApiError, Result};
use super::places::Unfinished;
use super::request::{self, Checked, Delivery, Endpoint};

/// The CPU time of one request, and the part of it that a first turn may have.
const CPU_TIME: Duration = Duration::from_secs(2);
const SHORT_TURN: Duration = Duration::from_millis(150);
/// That is enough for a prompt of so many tokens. A server with a longer context allows more, in proportion.
const USUAL_CONTEXT: usize = 1 << 18;
/// The memory of one request, with more for each token of the context.
const BYTES: u64 = 256 << 20;
const BYTES_FOR_A_TOKEN: u64 = 2 << 10;
/// Requests that each lane prepares at once.
const LANE_WIDTH: usize = 2;
/// For two lanes in each of two stages.
pub const MOST_THREADS: usize = 4 * LANE_WIDTH;
/// The engine waits for each mask of a constrained reply. So they too may take [`CPU_TIME`], and this for each token.
const MASK_TIME: Duration = Duration::from_millis(10);

/// A request that is ready for the scheduler.
pub struct Prepared {
    pub ask: Ask,
    pub delivery: Delivery,
}

/// The two stages, and what a request may use in both together.
pub struct Preparer {
    model: Arc<Model>,
    limits: Limits,
    prompts: Stage,
    schemas: Stage,
}

/// The two lanes for one kind of work.
struct Stage {
    short_lane: Arc<Semaphore>,
    long_lane: Arc<Semaphore>,
}

/// One try at some work, within these limits and for as long as the function says that it is wanted.
trait Turn<T>: Fn(Limits, &dyn Fn() -> bool) -> Outcome<T> + Clone + Send + 'static {}

impl<T, F: Fn(Limits, &dyn Fn() -> bool) -> Outcome<T> + Clone + Send + 'static> Turn<T> for F {}

type Outcome<T> = std::result::Result<T, Failure>;

/// Why a turn has given nothing.
enum Failure {
    Refused(ApiError),
    Stopped(Stopped),
}

impl Preparer {
    pub fn new(model: Arc<Model>) -> Self {
        let cpu = CPU_TIME * model.context.div_ceil(USUAL_CONTEXT) as u32;
        let limits = Limits { cpu, bytes: BYTES + BYTES_FOR_A_TOKEN * model.context as u64 };
        Self { model, limits, prompts: Stage::new(), schemas: Stage::new() }
    }

    /// Dropping the future ends the work.
    pub async fn prepare(&self, endpoint: Endpoint, body: Bytes, place: &Unfinished) -> Result<Prepared> {
        let model = self.model.clone();
        let check = move |limits: Limits, is_wanted: &dyn Fn() -> bool| {
            hipc_confine::run(limits, is_wanted, || request::check(&model, endpoint, &body)).map_err(Failure::Stopped)
        };
        let done = self.prompts.run(self.limits, place, check).await;
        let Done { value, cpu } = done.map_err(|failure| self.refusal(endpoint.prompt(), failure))?;
        let checked = value?;

        let mut constraint: Option<Box<dyn Constraint>> = None;
        if let Some(field) = enforced_field(&checked.expected) {
            let lost_turn = if cpu > SHORT_TURN { SHORT_TURN } else { Duration::ZERO };
            let left = Limits { cpu: self.limits.cpu.saturating_sub(cpu + lost_turn), ..self.limits };
            let compiled = self.schemas.run(left, place, self.compiler(&checked, field)).await;
            let grammar = compiled.map_err(|failure| self.refusal(field, failure))?;
            constraint = Some(Box::new(Enforced { grammar, spent: Duration::ZERO }));
        }
        Ok(Prepared { delivery: checked.delivery, ask: checked.into_ask(&self.model, constraint) })
    }

    /// A grammar cannot be sent from one process to another. So it is compiled within half of the time, and if that
    /// succeeds, again in this process. `field` is blamed for a fault.
    fn compiler(&self, checked: &Checked, field: &'static str) -> impl Turn<Grammar> + use<> {
        let model = self.model.clone();
        let prompt = checked.prompt.clone();
        let expected = checked.expected.clone();
        move |limits: Limits, is_wanted: &dyn Fn() -> bool| {
            let invalid = |error: hipc_text::Error| Failure::Refused(ApiError::invalid(field, error.cause()));
            let grammars = model.grammars().map_err(invalid)?;
            let compile = || grammars.compile(model.tokenizer(), &prompt, &expected);
            let half = Limits { cpu: limits.cpu / 2, ..limits };
            let tried = hipc_confine::run(half, is_wanted, || compile().map(drop));
            tried.map_err(Failure::Stopped)?.value.map_err(invalid)?;
            compile().map_err(invalid)
        }
    }

    fn refusal(&self, field: &str, failure: Failure) -> ApiError {
        match failure {
            Failure::Refused(error) => error,
            Failure::Stopped(stopped @ (Stopped::Time | Stopped::Memory)) => {
                let cause = format!("cannot prepare it: {}", self.limits.explain(&stopped));
                ApiError::field("request_too_costly", field, cause)
            }
            Failure::Stopped(stopped) => ApiError::internal(format!("cannot prepare the request: {stopped}")),
        }
    }
}

impl Stage {
    fn new() -> Self {
        let lane = || Arc::new(Semaphore::new(LANE_WIDTH));
        Self { short_lane: lane(), long_lane: lane() }
    }

    async fn run<T: Send + 'static>(&self, limits: Limits, place: &Unfinished, turn: impl Turn<T>) -> Outcome<T> {
        let short = Limits { cpu: SHORT_TURN.min(limits.cpu), ..limits };
        match in_lane(&self.short_lane, short, place, turn.clone()).await {
            Err(Failure::Stopped(Stopped::Time)) => {
                in_lane(&self.long_lane, Limits { cpu: limits.cpu - short.cpu, ..limits }, place, turn).await
            }
            outcome => outcome,
        }
    }
}

async fn in_lane<T: Send + 'static>(
    lane: &Arc<Semaphore>,
    limits: Limits,
    place: &Unfinished,
    turn: impl Turn<T>,
) -> Outcome<T> {
    // The thread keeps both until it has ended, even if the client has left by then.
    let held = (lane.clone().acquire_owned().await, place.clone());
    // It goes with this future, when the client leaves.
    let waiting = Arc::new(());
    let client = Arc::downgrade(&waiting);
    let thread = tokio::task::spawn_blocking(move || {
        let _held = held;
        turn(limits, &|| client.strong_count() > 0)
    });
    thread.await.map_err(|error| Failure::Refused(ApiError::internal(error)))?
}

/// A grammar, as a constraint that the scheduler can hold a reply to.
struct Enforced {
    grammar: Grammar,
    /// The CPU time of its masks so far.
    spent: Duration,
}

impl Constraint for Enforced {
    fn allowed(&mut self, reply: &[u32]) -> std::result::Result<Option<Vec<u32>>, String> {
        if self.spent > CPU_TIME + MASK_TIME * reply.len() as u32 {
            return Err(format!("the schema takes more than {} ms for each token", MASK_TIME.as_millis()));
        }
        let started = hipc_confine::thread_time();
        let allowed = self.grammar.allowed(reply);
        self.spent += hipc_confine::thread_time() - started;
        allowed.map(Some).map_err(|error| error.to_string())
    }
}
