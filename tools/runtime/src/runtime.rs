//! A model on its device, ready to reply.

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::Result;
use hipc_dispatch::{DeviceKind, Engine, Gpus, PrefixFolder, Scheduler, Settings, Workload};

use crate::draft::Draft;
use crate::load::{Loaded, blame};
use crate::purpose::Purpose;
use crate::replies::{Ask, Replies};
use crate::stream::Stream;
use crate::text::Text;
use crate::vision::MaybeVision;

/// A scheduler that gives replies. On a GPU, every kernel that its purpose can need has been compiled.
pub struct Runtime {
    scheduler: Scheduler,
    /// It reads the images of prompts.
    pub vision: MaybeVision,
    /// What a fault of the model is blamed on.
    checkpoint: PathBuf,
}

impl Runtime {
    /// The context of `settings` is the one that [`Purpose::context`] gives.
    pub fn start(loaded: &Loaded, purpose: Purpose, settings: &Settings, draft: &Draft) -> Result<Self> {
        let mut settings = settings.clone();
        let workload = purpose.workload(draft);
        // A prompt's batches may end at its pictures, and so have any length.
        let only_prompt = if loaded.vision.is_ok() { None } else { workload.only_prompt };
        settings.workload = Some(Workload { only_prompt, ..workload });
        // The emulated GPU is itself an instrument.
        settings.self_check &= settings.device != DeviceKind::Emulated;
        if let Purpose::Chat { .. } = purpose {
            // The points that a chat saves share their pages with its newest turn, so one context holds them all.
            settings.cache_tokens = Some(settings.context);
        }
        if let Ok(vision) = &loaded.vision
            && settings.device != DeviceKind::Cpu
        {
            settings.later_bytes = vision.gpu_bytes(&settings)?;
        }
        let mut scheduler = draft.scheduler(loaded, &settings, purpose.capacity())?;
        if let Ok(vision) = &loaded.vision {
            let taken = scheduler.engine().gpu_bytes();
            settings.gpu_memory = settings.gpu_memory.map(|most| most.saturating_sub(taken));
            if settings.gpus != Gpus::Needed || scheduler.engine().first_gpu() > 0 {
                // That is the card on which the decoder has left room.
                settings.gpus = Gpus::These(vec![scheduler.engine().first_gpu()]);
            }
            scheduler.see_with(vision.lazy_tower(&settings));
        }
        Ok(Self { scheduler, vision: loaded.vision.clone(), checkpoint: loaded.checkpoint.path().to_owned() })
    }

    /// See [`Scheduler::keep_prefixes_in`].
    pub fn keep_prefixes_in(&mut self, folder: PrefixFolder) -> Result<()> {
        Ok(self.scheduler.keep_prefixes_in(folder)?)
    }

    pub fn engine(&mut self) -> &Engine {
        self.scheduler.engine()
    }

    /// For running many requests at once. `text` is the model's.
    pub fn replies<'a>(&'a mut self, text: &'a Text) -> Replies<'a> {
        Replies::new(&mut self.scheduler, text)
    }

    /// Starts one reply. What its prompt shares with the last prompt and its reply does not run again.
    pub fn stream<'a>(&'a mut self, text: &'a Text, ask: Ask) -> Result<Stream<'a>> {
        Stream::start(Replies::new(&mut self.scheduler, text), ask, &self.checkpoint)
    }

    /// For each of the tokens, the logits of the next.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Vec<Vec<f32>>> {
        self.scheduler.logits(tokens).map_err(|error| blame(&self.checkpoint, error))
    }

    /// See [`Scheduler::read_text`].
    pub fn read_text(
        &mut self,
        tokens: &[u32],
        hidden: bool,
        read: &mut dyn FnMut(&mut Engine) -> hipc_dispatch::Result<ControlFlow<()>>,
    ) -> Result<()> {
        self.scheduler.read_text(tokens, hidden, read).map_err(|error| blame(&self.checkpoint, error))
    }
}
