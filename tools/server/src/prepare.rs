//! Prepares requests within limits on CPU time and memory, and only for as long as their clients wait.
//!
//! There are two stages: the prompt, and any schema. Work first gets a short turn in its stage. If it needs more, it starts
//! again in a second lane, so that cheap requests do not wait for the whole of costly ones. Images are decoded last, in a
//! lane of their own: their headers have bounded that work.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use hipc_confine::{Done, Limits, Stopped};
use hipc_dispatch::{Constraint, Picture};
use hipc_text::Grammar;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use super::Model;
use super::api::Protocol;
use super::error::{ApiError, Result};
use super::inquiry::{self, AllWanted, Checked};
use super::places::Unfinished;

/// The CPU time of one request, and the part of it that a first turn may have.
const CPU_TIME: Duration = Duration::from_secs(2);
const SHORT_TURN: Duration = Duration::from_millis(150);
/// That is enough for a prompt of so many tokens. A server with a longer context allows more, in proportion.
const USUAL_CONTEXT: usize = 1 << 18;
/// The memory of one request, with more for each token of the context.
const BYTES: u64 = 256 << 20;
const BYTES_FOR_A_TOKEN: u64 = 2 << 10;
/// And for each byte of its body, which is copied as it is parsed and as its images are handed back.
const BYTES_FOR_A_BYTE: u64 = 6;
/// Requests that each lane prepares at once.
const LANE_WIDTH: usize = 2;
/// For two lanes in each of two stages, and that of images.
pub const THREADS: usize = 5 * LANE_WIDTH;
/// The engine waits for each mask of a constrained reply. So they too may take [`CPU_TIME`], and this for each token.
const MASK_TIME: Duration = Duration::from_millis(10);

/// A request that is ready for the scheduler.
pub struct Prepared {
    pub wanted: AllWanted,
    pub checked: Arc<Checked>,
}

/// The two stages, which all models share.
pub struct Preparer {
    prompts: Stage,
    schemas: Stage,
    images: Arc<Semaphore>,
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

/// What a request may use in both stages together.
fn limits_for(model: &Model) -> Limits {
    let cpu = CPU_TIME * model.context.div_ceil(USUAL_CONTEXT) as u32;
    Limits { cpu, bytes: BYTES + BYTES_FOR_A_TOKEN * model.context as u64 }
}

impl Preparer {
    pub fn new() -> Self {
        Self { prompts: Stage::new(), schemas: Stage::new(), images: Arc::new(Semaphore::new(LANE_WIDTH)) }
    }

    /// Dropping the future ends the work.
    pub async fn prepare(
        &self,
        model: &Arc<Model>,
        protocol: Protocol,
        body: Bytes,
        place: &Unfinished,
    ) -> Result<Prepared> {
        let check = move |model: &Model, body: &[u8]| inquiry::check(model, protocol, body);
        let Done { value: checked, cpu } = self.read(model, body, protocol.prompt_field(), place, check).await?;
        let checked = Arc::new(checked);

        let mut grammar = None;
        if let Some(field) = &checked.enforced_field {
            let limits = limits_for(model);
            let lost_turn = if cpu > SHORT_TURN { SHORT_TURN } else { Duration::ZERO };
            let left = Limits { cpu: limits.cpu.saturating_sub(cpu + lost_turn), ..limits };
            let compiled = self.schemas.run(left, place, compiler(model.clone(), checked.clone())).await;
            grammar = Some(compiled.map_err(|failure| refusal(limits, field, failure))?);
        }
        let constraint = move || Some(Box::new(Enforced { grammar: grammar.clone()?, spent: Duration::ZERO }) as _);
        let pictures = if checked.images.is_empty() { Vec::new() } else { self.decode(model, &checked, place).await? };
        Ok(Prepared { wanted: checked.clone().wanted(model, pictures, constraint), checked })
    }

    /// The pictures of a request's images.
    async fn decode(
        &self,
        model: &Arc<Model>,
        checked: &Arc<Checked>,
        place: &Unfinished,
    ) -> Result<Vec<Arc<Picture>>> {
        let limits = limits_for(model);
        let model = model.clone();
        let checked = checked.clone();
        let turn = move |_: Limits, is_wanted: &dyn Fn() -> bool| {
            let mut pictures = Vec::new();
            for image in checked.images.iter().take_while(|_| is_wanted()) {
                pictures.extend(image.pictures(&model).map_err(Failure::Refused)?);
            }
            Ok(pictures)
        };
        in_lane(&self.images, limits, place, turn).await.map_err(|failure| refusal(limits, "messages", failure))
    }

    /// The first stage alone. `field` is blamed if the work passes a limit.
    pub async fn read<T: Serialize + DeserializeOwned + Send + 'static>(
        &self,
        model: &Arc<Model>,
        body: Bytes,
        field: &str,
        place: &Unfinished,
        work: impl Fn(&Model, &[u8]) -> Result<T> + Clone + Send + 'static,
    ) -> Result<Done<T>> {
        let mut limits = limits_for(model);
        if model.sees() {
            limits.bytes += BYTES_FOR_A_BYTE * body.len() as u64;
        }
        let model = model.clone();
        let turn = move |limits: Limits, is_wanted: &dyn Fn() -> bool| {
            hipc_confine::run(limits, is_wanted, || work(&model, &body)).map_err(Failure::Stopped)
        };
        let done = self.prompts.run(limits, place, turn).await;
        let Done { value, cpu } = done.map_err(|failure| refusal(limits, field, failure))?;
        Ok(Done { value: value?, cpu })
    }
}

/// A grammar cannot be sent from one process to another. So it is compiled within half of the time, and if that succeeds,
/// again in this process.
fn compiler(model: Arc<Model>, checked: Arc<Checked>) -> impl Turn<Grammar> {
    move |limits: Limits, is_wanted: &dyn Fn() -> bool| {
        let field = checked.enforced_field.as_deref().unwrap_or_default();
        let invalid = |error: hipc_text::Error| Failure::Refused(ApiError::invalid(field, error.cause()));
        let grammars = model.grammars().map_err(invalid)?;
        let compile = || grammars.compile(model.tokenizer(), &checked.prompts[0], &checked.expected);
        let half = Limits { cpu: limits.cpu / 2, ..limits };
        let tried = hipc_confine::run(half, is_wanted, || compile().map(drop));
        tried.map_err(Failure::Stopped)?.value.map_err(invalid)?;
        compile().map_err(invalid)
    }
}

fn refusal(limits: Limits, field: &str, failure: Failure) -> ApiError {
    match failure {
        Failure::Refused(error) => error,
        Failure::Stopped(stopped @ (Stopped::Time | Stopped::Memory)) => {
            ApiError::field("request_too_costly", field, format!("cannot prepare it: {}", limits.explain(&stopped)))
        }
        Failure::Stopped(stopped) => ApiError::internal(format!("cannot prepare the request: {stopped}")),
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
