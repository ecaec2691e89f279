//! A decoder's tower, and an image's way to its pictures and to its spelling in a prompt.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use hipc_dispatch::{Encoder, LazyTower, Picture, Settings};
use hipc_image::Bitmap;
use hipc_ir::encoder::{Encodes, Sight, Tower};
use hipc_ir::expand::{Corner, Filter, ImagePlan, PicturePlan, Size};
use hipc_ir::tape::digest;
use hipc_text::{ImagePart, ImageSpelling};

use crate::load::Loaded;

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
    pub(crate) sight: Sight,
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

    /// Brings the tower onto a device. `settings` may be its decoder's, whose sizes and placement do not count here.
    pub fn encoder(&self, settings: &Settings) -> hipc_dispatch::Result<Encoder> {
        let mut settings = Settings { context: self.tower().most_patches, neighbours: None, ..settings.clone() };
        settings.lowering.placement = Default::default();
        // Only what a decoder keeps is worth the loss of an 8-bit cache.
        settings.lowering.kv.take_if(|kv| *kv == hipc_ir::tape::Kv::Q8);
        self.loaded.encoder(&settings)
    }

    /// The same when the first picture comes.
    pub(crate) fn lazy_tower(self: Arc<Self>, settings: Settings) -> LazyTower {
        let Loaded { definition, checkpoint, .. } = &self.loaded;
        let identity = digest(&(format!("{:?}", definition.sources), checkpoint.stamp()));
        LazyTower::new(identity, move || {
            tracing::info!("loading the tower, {}", self.loaded.program);
            self.encoder(&settings)
        })
    }
}
