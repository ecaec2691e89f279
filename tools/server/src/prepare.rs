//! Prepares requests within limits on CPU time and memory, and only for as long as their clients wait.
//!
//! Every request first gets a short turn. One that needs more starts again in a second lane, so that costly requests
//! wait for each other and not in front of the cheap ones.

use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::body::Bytes;
use hipc_confine::{Limits, Stopped};
use hipc_dispatch::Constraint;
use hipc_runtime::Ask;
use hipc_text::Grammar;
use tokio::sync::Semaphore;

use super::Model;
use super::chat::enforced_field;
use super::error::{ApiError, Result};
use super::places::Unfinished;
use super::request::{self, Checked, Delivery, Endpoint};

/// The CPU time of one request, and the part of it that its first turn may have.
const CPU_TIME: Duration = Duration::from_secs(2);
const SHORT_TURN: Duration = Duration::from_millis(150);
/// That is enough for a prompt of so many tokens. A server with a longer context allows more, in proportion.
const USUAL_CONTEXT: usize = 1 << 18;
/// The memory of one request, with more for each token of the context.
const BYTES: u64 = 256 << 20;
const BYTES_FOR_A_TOKEN: u64 = 2 << 10;
/// Requests that each lane prepares at once.
const LANE_WIDTH: usize = 2;
pub const MOST_THREADS: usize = 2 * LANE_WIDTH;
/// The engine waits for each mask of a constrained reply. So they too may take [`CPU_TIME`], and this for each token.
const MASK_TIME: Duration = Duration::from_millis(10);

/// A request that is ready for the scheduler.
pub struct Prepared {
    pub ask: Ask,
    pub delivery: Delivery,
}

/// The two lanes.
pub struct Preparer {
    model: Arc<Model>,
    limits: Limits,
    short_lane: Arc<Semaphore>,
    long_lane: Arc<Semaphore>,
}

/// One try at one request.
struct Turn {
    model: Arc<Model>,
    endpoint: Endpoint,
    body: Bytes,
    limits: Limits,
    /// It leads nowhere once the client has left.
    client: Weak<()>,
}

/// Why a turn has given nothing.
enum Failure {
    Refused(ApiError),
    /// The work on this field was stopped.
    Stopped(&'static str, Stopped),
}

impl Preparer {
    pub fn new(model: Arc<Model>) -> Self {
        let cpu = CPU_TIME * model.context.div_ceil(USUAL_CONTEXT) as u32;
        let limits = Limits { cpu, bytes: BYTES + BYTES_FOR_A_TOKEN * model.context as u64 };
        let lane = || Arc::new(Semaphore::new(LANE_WIDTH));
        Self { model, limits, short_lane: lane(), long_lane: lane() }
    }

    /// Dropping the future ends the work.
    pub async fn prepare(&self, endpoint: Endpoint, body: Bytes, place: &Unfinished) -> Result<Prepared> {
        let client = Arc::new(());
        let turn = |cpu: Duration| Turn {
            model: self.model.clone(),
            endpoint,
            body: body.clone(),
            limits: Limits { cpu, ..self.limits },
            client: Arc::downgrade(&client),
        };
        let mut outcome = turn(SHORT_TURN).in_lane(&self.short_lane, place).await;
        if let Err(Failure::Stopped(_, Stopped::Time)) = outcome {
            outcome = turn(self.limits.cpu - SHORT_TURN).in_lane(&self.long_lane, place).await;
        }
        outcome.map_err(|failure| match failure {
            Failure::Refused(error) => error,
            Failure::Stopped(field, stopped @ (Stopped::Time | Stopped::Memory)) => ApiError::field(
                "request_too_costly",
                field,
                format!("cannot prepare it: {}", self.limits.explain(&stopped)),
            ),
            Failure::Stopped(_, stopped) => ApiError::internal(format!("cannot prepare the request: {stopped}")),
        })
    }
}

impl Turn {
    async fn in_lane(self, lane: &Arc<Semaphore>, place: &Unfinished) -> std::result::Result<Prepared, Failure> {
        // The thread keeps both until it has ended, even if the client has left by then.
        let held = (lane.clone().acquire_owned().await, place.clone());
        let thread = tokio::task::spawn_blocking(move || {
            let _held = held;
            self.run()
        });
        thread.await.map_err(|error| Failure::Refused(ApiError::internal(error)))?
    }

    fn is_wanted(&self) -> bool {
        self.client.strong_count() > 0
    }

    fn run(&self) -> std::result::Result<Prepared, Failure> {
        let Self { model, endpoint, body, limits, .. } = self;
        let done = hipc_confine::run(*limits, &|| self.is_wanted(), || request::check(model, *endpoint, body));
        let done = done.map_err(|stopped| Failure::Stopped(endpoint.prompt(), stopped))?;
        let checked = done.value.map_err(Failure::Refused)?;
        let grammar = match enforced_field(&checked.expected) {
            Some(field) => Some(self.grammar(&checked, field, limits.cpu.saturating_sub(done.cpu))?),
            None => None,
        };
        let constraint =
            grammar.map(|grammar| Box::new(Enforced { grammar, spent: Duration::ZERO }) as Box<dyn Constraint>);
        Ok(Prepared { delivery: checked.delivery, ask: checked.into_ask(model, constraint) })
    }

    /// A grammar cannot be sent from one process to another. So it is compiled within half of the time that is `left`, and
    /// if that succeeds, again in this process. `field` is blamed for a fault.
    fn grammar(&self, checked: &Checked, field: &'static str, left: Duration) -> std::result::Result<Grammar, Failure> {
        let invalid = |error: hipc_text::Error| Failure::Refused(ApiError::invalid(field, error.cause()));
        let grammars = self.model.grammars().map_err(invalid)?;
        let compile = || grammars.compile(self.model.tokenizer(), &checked.prompt, &checked.expected);
        let half = Limits { cpu: left / 2, ..self.limits };
        let tried = hipc_confine::run(half, &|| self.is_wanted(), || compile().map(drop));
        tried.map_err(|stopped| Failure::Stopped(field, stopped))?.value.map_err(invalid)?;
        compile().map_err(invalid)
    }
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
