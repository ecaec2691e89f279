//! The thread that owns one model: it makes the model known, and then works for as long as requests can come.

use std::sync::{Arc, mpsc};

use hipc_dispatch::Stats;
use hipc_runtime::{Embedder, Runtime, Text};

use super::Model;
use super::encoder_worker::{EncoderJob, EncoderWorker};
use super::health::Health;
use super::metrics::Metrics;
use super::worker::{Job, Worker};

/// A model on its device.
pub enum Started {
    Decoder(Box<Runtime>),
    Encoder(Box<Embedder>),
}

/// The way to a model's thread.
pub(super) enum Inbox {
    Decoder(mpsc::Sender<Job>),
    Encoder(mpsc::Sender<EncoderJob>),
}

/// A loaded model, as a request holds it. It stays loaded for as long as any request does, or has work in it.
pub(super) struct Lease {
    pub model: Arc<Model>,
    pub inbox: Inbox,
    pub promised_host_bytes: u64,
}

/// What a model's thread has of the server.
pub(super) struct Post {
    /// The model's place among those that are served.
    pub at: usize,
    pub id: String,
    pub metrics: Arc<Metrics>,
    pub health: Arc<Health>,
    /// Told when the model takes requests, or why it will not.
    pub report: mpsc::Sender<anyhow::Result<Arc<Lease>>>,
}

impl Post {
    pub fn generate(self, mut runtime: Runtime, text: Text) {
        let vision = runtime.vision.clone();
        let model = Arc::new(Model::new(self.id.clone(), text, runtime.engine(), vision, None));
        let promised_host_bytes = runtime.engine().promised_host_bytes();
        let replies = runtime.replies(&model.text);
        let (jobs, inbox) = mpsc::channel();
        self.open(Lease { model: model.clone(), inbox: Inbox::Decoder(jobs), promised_host_bytes }, replies.stats());
        Worker::new(self.at, &self.metrics, &self.health).run(replies, &inbox);
        self.metrics.retire(self.at);
    }

    pub fn encode(self, mut embedder: Embedder, text: Text) {
        let vision = Err("it is an encoder of texts".to_owned());
        let model =
            Arc::new(Model::new(self.id.clone(), text, embedder.engine(), vision, Some(embedder.rules.clone())));
        let promised_host_bytes = embedder.engine().promised_host_bytes();
        let (jobs, inbox) = mpsc::channel();
        self.open(Lease { model, inbox: Inbox::Encoder(jobs), promised_host_bytes }, Stats::default());
        EncoderWorker::new(self.at, &self.metrics, &self.health).run(&mut embedder, &inbox);
        self.metrics.retire(self.at);
    }

    fn open(&self, lease: Lease, stats: Stats) {
        self.metrics.publish(self.at, stats);
        _ = self.report.send(Ok(Arc::new(lease)));
    }
}
