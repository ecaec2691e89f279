//! The models behind one port. Each is loaded when a request first needs it, and has a thread that owns its runtime.

use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use axum::http::StatusCode;
use hipc_dispatch::Neighbours;
use hipc_runtime::Text;
use serde_json::{Value, json};
use wildmatch::WildMatch;

use super::error::{ApiError, Result};
use super::health::Health;
use super::metrics::Metrics;
use super::post::{Lease, Post, Started};
use super::{Model, api, locked, log};

/// Lowering recurses, so a model's thread has as much stack as a main thread and more.
const STACK_BYTES: usize = 16 << 20;
/// How long a [`Failure`] stands for further loads.
const FAILURE_LASTS: Duration = Duration::from_secs(60);
/// How often a model that is to be unloaded is asked whether it has finished.
const DRAINING_TICK: Duration = Duration::from_millis(10);

/// Brings a model onto its device, beside any others. Its text has a tokenizer.
pub type Load = Arc<dyn Fn(Option<Neighbours>) -> anyhow::Result<(Started, Text)> + Send + Sync>;

/// A model that may be asked for.
pub struct Source {
    pub id: String,
    pub load: Load,
}

/// The models of a server. The first is loaded at once, and answers a request that names none.
pub struct Models {
    pub sources: Vec<Source>,
    /// Patterns for further names of the first.
    pub aliases: Vec<String>,
    /// How many may be loaded at once, if memory allows.
    pub most_loaded: usize,
}

/// A model that is loaded.
struct Resident {
    lease: Arc<Lease>,
    thread: JoinHandle<()>,
    last_used: Instant,
}

/// What decides whether a loaded model makes way.
struct Standing {
    at: usize,
    is_busy: bool,
    last_used: Instant,
    promised_host_bytes: u64,
}

/// A load that has run out of memory though others were unloaded for it.
struct Failure {
    when: Instant,
    cause: String,
}

/// What a loaded model's card says of it.
#[derive(Clone, Copy)]
struct Facts {
    context: usize,
    /// What it can be asked for.
    capabilities: &'static [&'static str],
}

impl Facts {
    fn of(model: &Model) -> Self {
        let capabilities: &[&str] = match &model.text_rules {
            Some(rules) if rules.is_reranker => &["rerank"],
            Some(_) => &["embedding", "rerank"],
            None if model.sees() => &["completion", "vision"],
            None => &["completion"],
        };
        Self { context: model.context, capabilities }
    }
}

/// One model's place in the catalog.
struct Entry {
    source: Source,
    /// Present while it takes new requests.
    resident: Mutex<Option<Resident>>,
    /// Known for as long as it is in memory.
    facts: Mutex<Option<Facts>>,
    failure: Mutex<Option<Failure>>,
    health: Arc<Health>,
}

/// All the models, loaded or not.
pub(super) struct Catalog {
    entries: Vec<Entry>,
    aliases: Vec<WildMatch>,
    most_loaded: usize,
    /// When the server started, in seconds since 1970.
    created: u64,
    metrics: Arc<Metrics>,
    /// Held while a model is loaded, or another makes way for it.
    changing: Arc<tokio::sync::Mutex<()>>,
}

impl Catalog {
    pub fn start(models: Models, metrics: Arc<Metrics>) -> anyhow::Result<Self> {
        let entry = |source| Entry {
            source,
            resident: Mutex::default(),
            facts: Mutex::default(),
            failure: Mutex::default(),
            health: Arc::default(),
        };
        let catalog = Self {
            entries: models.sources.into_iter().map(entry).collect(),
            aliases: models.aliases.iter().map(|alias| WildMatch::new(alias)).collect(),
            most_loaded: models.most_loaded,
            created: api::now(),
            metrics,
            changing: Arc::default(),
        };
        catalog.load(0)?;
        Ok(catalog)
    }

    /// The place of the model that a request names.
    pub fn find(&self, id: Option<&str>) -> Result<usize> {
        let Some(id) = id else { return Ok(0) };
        let by_id = self.entries.iter().position(|entry| entry.source.id == id);
        by_id.or(self.aliases.iter().any(|alias| alias.matches(id)).then_some(0)).ok_or_else(|| {
            let ids = Vec::from_iter(self.entries.iter().map(|entry| format!("`{}`", entry.source.id)));
            let message = format!("there is no model `{id}`; this server has {}", ids.join(", "));
            ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message)
        })
    }

    pub fn id(&self, at: usize) -> &str {
        &self.entries[at].source.id
    }

    pub fn cards(&self) -> Vec<Value> {
        (0..self.entries.len()).map(|at| self.card(at)).collect()
    }

    /// A model's context and capabilities are known only while it is loaded.
    pub fn card(&self, at: usize) -> Value {
        let facts = *locked(&self.entries[at].facts);
        json!({
            "id": self.id(at),
            "object": "model",
            "created": self.created,
            "owned_by": "hipc",
            "max_model_len": facts.map(|facts| facts.context),
            "capabilities": facts.map(|facts| facts.capabilities),
            "loaded": facts.is_some(),
        })
    }

    /// Whether some model takes images or, not being loaded, might.
    pub fn may_see(&self) -> bool {
        self.entries.iter().any(|entry| locked(&entry.facts).is_none_or(|facts| facts.capabilities.contains(&"vision")))
    }

    /// Why a request for some loaded model would get no tokens, if it would not.
    pub fn trouble(&self) -> Option<String> {
        self.entries.iter().find_map(|entry| entry.health.trouble())
    }

    /// Waits for the model to be loaded, if it is not. A load that has begun goes on if the future is dropped.
    pub async fn lease(self: &Arc<Self>, at: usize) -> Result<Arc<Lease>> {
        if let Some(lease) = self.if_loaded(at) {
            return Ok(lease);
        }
        let turn = self.changing.clone().lock_owned().await;
        let (sender, loaded) = tokio::sync::oneshot::channel();
        let catalog = self.clone();
        // A thread of its own, so that a server which is told to stop does not wait for a download.
        std::thread::spawn(move || {
            let outcome = catalog.load_unless_it_has_failed(at, &|| !sender.is_closed());
            _ = sender.send(outcome);
            drop(turn);
        });
        loaded.await.map_err(ApiError::internal)?.map_err(|error| {
            let message = format!("cannot load `{}`: {error:#}", self.id(at));
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "model_not_loaded", message)
        })
    }

    /// A model whose thread has died, or whose engine has given up, counts as not loaded.
    fn if_loaded(&self, at: usize) -> Option<Arc<Lease>> {
        let mut resident = locked(&self.entries[at].resident);
        resident.take_if(|resident| resident.thread.is_finished());
        if self.entries[at].health.has_given_up() {
            return None;
        }
        let resident = resident.as_mut()?;
        resident.last_used = Instant::now();
        Some(resident.lease.clone())
    }

    /// The first model that takes requests, if any does.
    pub fn first_loaded(&self) -> Option<usize> {
        self.entries.iter().position(|entry| locked(&entry.resident).is_some())
    }

    /// A model that has just proved too large is not tried again, since others would be unloaded for it each time.
    fn load_unless_it_has_failed(&self, at: usize, is_wanted: &dyn Fn() -> bool) -> anyhow::Result<Arc<Lease>> {
        if let Some(lease) = self.if_loaded(at) {
            return Ok(lease);
        }
        // One that has given up still holds its memory.
        self.unload_if_resident(at);
        let failure = &self.entries[at].failure;
        if let Some(Failure { cause, .. }) = locked(failure).as_ref().filter(|last| last.when.elapsed() < FAILURE_LASTS)
        {
            bail!("{cause}");
        }
        let loaded_before = self.standings().len();
        let outcome = self.make_room_and_load(at, is_wanted);
        if let Err(error) = &outcome
            && self.standings().len() < loaded_before
            && is_short_of_memory(error)
        {
            *locked(failure) = Some(Failure { when: Instant::now(), cause: format!("{error:#}") });
        }
        outcome
    }

    fn make_room_and_load(&self, at: usize, is_wanted: &dyn Fn() -> bool) -> anyhow::Result<Arc<Lease>> {
        if self.standings().len() >= self.most_loaded {
            self.unload_one(is_wanted)?;
        }
        log::line(format_args!("Loading {}", self.id(at)));
        loop {
            let outcome = self.load(at);
            if !outcome.as_ref().is_err_and(is_short_of_memory) || self.standings().is_empty() {
                return outcome;
            }
            self.unload_one(is_wanted)?;
        }
    }

    /// One for each model that takes requests.
    fn standings(&self) -> Vec<Standing> {
        let standing = |(at, entry): (usize, &Entry)| {
            let resident = locked(&entry.resident);
            let resident = resident.as_ref()?;
            let Resident { lease, last_used, .. } = resident;
            let promised_host_bytes = lease.promised_host_bytes;
            Some(Standing { at, is_busy: self.is_busy(at, resident), last_used: *last_used, promised_host_bytes })
        };
        self.entries.iter().enumerate().filter_map(standing).collect()
    }

    fn is_busy(&self, at: usize, resident: &Resident) -> bool {
        let has_work = !self.metrics.is_idle(at) && !resident.thread.is_finished();
        has_work || Arc::strong_count(&resident.lease) > 1
    }

    /// Unloads the idle model that was used longest ago or, if none is idle, a busy one once its requests have ended. New
    /// requests for that one wait their turn. It stays if the room is no longer wanted by then.
    fn unload_one(&self, is_wanted: &dyn Fn() -> bool) -> anyhow::Result<()> {
        let leaving = self.standings().into_iter().min_by_key(|standing| (standing.is_busy, standing.last_used));
        let Some(Standing { at, .. }) = leaving else { return Ok(()) };
        let Some(resident) = locked(&self.entries[at].resident).take() else { return Ok(()) };
        while self.is_busy(at, &resident) && is_wanted() {
            std::thread::sleep(DRAINING_TICK);
        }
        if !is_wanted() {
            *locked(&self.entries[at].resident) = Some(resident);
            bail!("its client has left");
        }
        log::line(format_args!("Unloading {}", self.id(at)));
        self.unload(at, resident);
        Ok(())
    }

    fn unload(&self, at: usize, Resident { lease, thread, .. }: Resident) {
        drop(lease);
        _ = thread.join();
        *locked(&self.entries[at].facts) = None;
    }

    fn unload_if_resident(&self, at: usize) {
        let resident = locked(&self.entries[at].resident).take();
        if let Some(resident) = resident {
            self.unload(at, resident);
        }
    }

    /// Waits for each model's thread, so that its device is given back in good order.
    pub fn unload_all(&self) {
        (0..self.entries.len()).for_each(|at| self.unload_if_resident(at));
    }

    fn load(&self, at: usize) -> anyhow::Result<Arc<Lease>> {
        let others = self.standings();
        let promised_host_bytes = others.iter().map(|other| other.promised_host_bytes).sum();
        let neighbours = (!others.is_empty()).then_some(Neighbours { promised_host_bytes });

        let entry = &self.entries[at];
        let load = entry.source.load.clone();
        let (report, outcome) = mpsc::channel();
        let post = Post {
            at,
            id: entry.source.id.clone(),
            metrics: self.metrics.clone(),
            health: entry.health.clone(),
            report,
        };
        let run = move || match load(neighbours) {
            Ok((Started::Decoder(runtime), text)) => post.generate(*runtime, text),
            Ok((Started::Encoder(embedder), text)) => post.encode(*embedder, text),
            Err(error) => _ = post.report.send(Err(error)),
        };
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(run)?;
        let loaded = outcome.recv().unwrap_or_else(|_| Err(anyhow!("its thread has failed")));
        entry.health.end_load(loaded.is_err());
        let lease = loaded?;
        *locked(&entry.facts) = Some(Facts::of(&lease.model));
        *locked(&entry.resident) = Some(Resident { lease: lease.clone(), thread, last_used: Instant::now() });
        Ok(lease)
    }
}

fn is_short_of_memory(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(hipc_dispatch::Error::Memory { .. }))
}
