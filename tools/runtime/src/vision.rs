//! A decoder's tower, and an image's way to its pictures and to its spelling in a prompt.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use hipc_arch::{Adapter, Model, programs};
use hipc_dispatch::{Compiler, Encoder, LazyTower, Picture, Settings, Target};
use hipc_image::Bitmap;
use hipc_ir::encoder::{Encodes, Sight, Tower};
use hipc_ir::expand::{Corner, Filter, ImagePlan, PicturePlan, Size};
use hipc_ir::syntax::ContainerKind;
use hipc_text::{ImagePart, ImageSpelling};

use crate::load::{Loaded, Loader, Sort};

/// Any GPU needs about as much memory for a tape as this one.
const TYPICAL_GPU: Target = Target::Cuda(90);

/// How a decoder's tower is found and set up.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TowerChoices {
    /// Its program, if not the one that `auto` would choose.
    pub program: Option<String>,
    /// A GGUF model's tower, if not the file beside it.
    pub mmproj: Option<PathBuf>,
    /// The most tokens that an image is to take, as far as the program can keep to that.
    pub image_tokens: Option<usize>,
}

/// A model's tower, or why it has none.
pub type MaybeVision = Result<Arc<Vision>, String>;

/// A tower that has been bound. No weight has been read yet.
pub struct Vision {
    loaded: Loaded,
    sight: Sight,
}

/// An image as a decoder takes it.
#[derive(Clone)]
pub struct Image {
    /// As it was read.
    pub file: Arc<[u8]>,
    pub spelling: ImageSpelling,
    /// One for each run of rows in the spelling.
    pub pictures: Vec<Arc<Picture>>,
}

/// Says that a model cannot see, and why.
pub fn blindness(cause: &str) -> String {
    format!("this model takes no images: {}", cause.strip_prefix("error: ").unwrap_or(cause))
}

impl Loader {
    /// Binds a decoder's tower, and the decoder again as it takes that tower's rows. The tower takes its part of each adapter.
    pub(crate) fn give_sight(&self, decoder: &mut Loaded, adapters: &mut Vec<(Adapter, f32)>) -> Result<MaybeVision> {
        let is_asked_for = self.tower.program.is_some() || self.tower.mmproj.is_some();
        let mut vision = match self.bind_seeing(decoder) {
            Ok(vision) => vision,
            Err(error) if is_asked_for => return Err(error),
            // A tower that nobody has asked for must not keep its decoder from text.
            Err(error) => {
                let cause = format!("{error:#}");
                let checkpoint = &decoder.checkpoint;
                // This reads every program's outline, so it comes after the cheap question.
                let is_known = || {
                    checkpoint.kind == ContainerKind::Gguf
                        || programs::choose_tower(checkpoint, &self.program_folders).is_ok()
                };
                if checkpoint.has_tower() && is_known() {
                    hipc_dispatch::warn(format_args!("{}", blindness(cause.lines().next().unwrap_or_default())));
                }
                return Ok(Err(cause));
            }
        };
        let mut parts = Vec::new();
        adapters.retain_mut(|(adapter, scale)| {
            let part = adapter.take_towers_part(&decoder.definition, &vision.loaded.definition);
            if part.is_empty() {
                return true;
            }
            parts.push((part, *scale));
            !adapter.is_empty()
        });
        vision.loaded = vision.loaded.adapted(&parts)?;
        Ok(Ok(Arc::new(vision)))
    }

    /// Changes the decoder only if both fit.
    fn bind_seeing(&self, decoder: &mut Loaded) -> Result<Vision> {
        let name = self.tower.program.as_ref().filter(|&name| name != "auto");
        let named = name.map(|name| programs::load(name).map(|program| (name.clone(), program))).transpose()?;
        let loader = Loader { sort: Sort::Tower, sees: false, context: None, ..self.clone() };
        let vision = Vision::new(loader.bind(named, decoder.checkpoint.clone())?);
        decoder.model = Model::bind_seeing(&vision.sight, self.context, &decoder.definition, &decoder.checkpoint)?;
        Ok(vision)
    }
}

impl Vision {
    /// `loaded` is a tower.
    pub fn new(loaded: Loaded) -> Self {
        let graph = &loaded.model.graph;
        let Some(Encodes::Image(tower)) = graph.encodes.clone() else { unreachable!("a tower encodes images") };
        Self { sight: Sight { tower, width: graph.vocabulary() }, loaded }
    }

    fn tower(&self) -> &Tower {
        &self.sight.tower
    }

    fn plan(&self, size: hipc_image::Size) -> Result<ImagePlan> {
        let Loaded { checkpoint, definition, .. } = &self.loaded;
        Ok(checkpoint.plan_image(definition, Size { height: size.height, width: size.width })?)
    }

    /// How an image of this size stands in a prompt.
    pub fn spell(&self, size: hipc_image::Size) -> Result<ImageSpelling> {
        Ok(self.spelling(&self.plan(size)?))
    }

    fn spelling(&self, plan: &ImagePlan) -> ImageSpelling {
        let parts_of = |picture: &PicturePlan| {
            let rows = ImagePart::Rows { count: picture.rows, token: self.tower().token };
            [ImagePart::Text(picture.before.clone()), rows, ImagePart::Text(picture.after.clone())]
        };
        ImageSpelling { marker: plan.marker.clone(), parts: plan.pictures.iter().flat_map(parts_of).collect() }
    }

    /// Decodes an image's file, and resizes and cuts it for the tower.
    pub fn read(&self, file: &[u8]) -> Result<Image> {
        let plan = self.plan(hipc_image::measure(file)?)?;
        let filter = match plan.filter {
            Filter::Bilinear => hipc_image::Filter::Bilinear,
            Filter::Bicubic => hipc_image::Filter::Bicubic,
            Filter::Lanczos => hipc_image::Filter::Lanczos,
        };
        let in_pixels = |Size { height, width }| hipc_image::Size { height, width };
        let mut whole = hipc_image::decode(file)?;
        for &size in &plan.sizes {
            whole = whole.resized(in_pixels(size), filter);
        }
        let cut_out = |picture: &PicturePlan| {
            let Bitmap { size, rgb } = match picture.corner {
                Some(Corner { top, left }) => whole.cropped(top, left, in_pixels(picture.size)),
                None => whole.resized(in_pixels(picture.size), filter),
            };
            Arc::new(Picture { height: size.height, width: size.width, rgb })
        };
        Ok(Image {
            file: file.into(),
            spelling: self.spelling(&plan),
            pictures: plan.pictures.iter().map(cut_out).collect(),
        })
    }

    /// The settings of the tower, from those of a decoder, whose sizes and placement do not count here.
    fn settings(&self, decoders: &Settings) -> Settings {
        let context = self.tower().most_patches;
        let mut settings = Settings { context, later_bytes: 0, neighbours: None, ..decoders.clone() };
        settings.lowering.placement = Default::default();
        settings.lowering.ranks = 1;
        // Only what a decoder keeps is worth the loss of an 8-bit cache.
        settings.lowering.kv.take_if(|kv| *kv == hipc_ir::tape::Kv::Q8);
        settings
    }

    /// About how much of a GPU's memory the tower takes.
    pub(crate) fn gpu_bytes(&self, settings: &Settings) -> Result<u64> {
        let Settings { context, lowering, .. } = self.settings(settings);
        let model = &self.loaded.model;
        Ok(Compiler::new(model.graph.clone(), &*model.weights, TYPICAL_GPU, lowering).footprint(context)?.total())
    }

    /// Brings the tower onto a device.
    pub fn encoder(&self, settings: &Settings) -> hipc_dispatch::Result<Encoder> {
        self.loaded.encoder(&self.settings(settings))
    }

    /// The same when the first picture comes.
    pub(crate) fn lazy_tower(&self, settings: &Settings) -> LazyTower {
        let model = &self.loaded.model;
        LazyTower::new(model.graph.clone(), model.weights.clone(), self.settings(settings))
    }
}
