//! A checkpoint as a tower's program sees it: the decoder's own files, or the `mmproj` beside a GGUF file.

use std::path::{Path, PathBuf};

use hipc_ir::syntax::ContainerKind;
use serde_json::Value;

use crate::checkpoint::{Checkpoint, PROCESSOR_FILES, names_in};
use crate::error::Error;
use crate::file::read_json_if_present;
use crate::mmproj;
use crate::parts::PartName;

impl Checkpoint {
    /// The checkpoint of this decoder's tower. Its config gains `decoder`, `processor` and `image_tokens`. A GGUF file's
    /// tower is in `mmproj`, which is otherwise sought beside it.
    pub fn for_tower(&self, mmproj: Option<&Path>, image_tokens: Option<usize>) -> Result<Self, Error> {
        let mut tower = match (self.kind, mmproj) {
            (ContainerKind::Gguf, Some(path)) => Self::of_mmproj(path)?,
            (ContainerKind::Gguf, None) => Self::of_mmproj(&self.mmproj_beside()?)?,
            (_, Some(path)) => return Err(Error::file(path, "an mmproj goes only with a GGUF file")),
            (_, None) => self.with_processor()?,
        };
        tower.config["decoder"] = self.config.clone();
        tower.config["decoder"]["model_type"] = self.model_types.first().cloned().into();
        tower.config["image_tokens"] = image_tokens.into();
        Ok(tower)
    }

    /// Whether it has the config or the file of a tower, which may yet be one that no program runs.
    pub fn has_tower(&self) -> bool {
        self.config["vision_config"].is_object() || (self.kind == ContainerKind::Gguf && self.mmproj_beside().is_ok())
    }

    /// Whether it is the GGUF file of a tower, and so no model.
    pub fn is_mmproj(&self) -> bool {
        self.kind == ContainerKind::Gguf && self.projector_type().is_some()
    }

    fn projector_type(&self) -> Option<&str> {
        self.config["vision"]["projector_type"].as_str().or(self.config["projector_type"].as_str())
    }

    /// The parts of a split often have a folder of their own, below the one that has the tower.
    fn mmproj_beside(&self) -> Result<PathBuf, Error> {
        let own = self.origin.file_name().unwrap_or_default().to_string_lossy();
        let above = PartName::parse(&own).map(|_| self.folder.join(".."));
        let found_in = |folder: PathBuf| {
            let names = names_in(&folder).ok()?;
            Some(folder.join(mmproj::choose(&own, names.iter().map(String::as_str))?))
        };
        let found = [self.folder.clone()].into_iter().chain(above).find_map(found_in);
        found.ok_or_else(|| {
            Error::file(&self.origin, "it has no mmproj file beside it whose name fits its own; --mmproj names one")
        })
    }

    /// Its model type is that of its projector.
    fn of_mmproj(path: &Path) -> Result<Self, Error> {
        let tower = Self::open(path)?;
        let Some(projector) = tower.projector_type().map(str::to_owned) else {
            return Err(Error::file(path, "it is no mmproj file for images: it has no `clip.projector_type`"));
        };
        Ok(Self { model_types: vec![projector], ..tower })
    }

    /// A warning, if the checkpoint of a tower does not say how its images are prepared.
    pub(crate) fn lack_of_processor(&self) -> Option<String> {
        let is_unsaid = self.config["processor"].as_object().is_some_and(|settings| settings.is_empty());
        let assumed = "so images are resized and normalized as is usual for its family";
        (is_unsaid && self.has_weights())
            .then(|| format!("{}: it has no {}, {assumed}", self.folder.display(), PROCESSOR_FILES.join(" or ")))
    }

    /// transformers saves the settings for images inside the processor's file, or in a file of their own.
    fn with_processor(&self) -> Result<Self, Error> {
        if !self.config["vision_config"].is_object() {
            return Err(Error::file(&self.origin, "it has no `vision_config`"));
        }
        let [whole, apart] = PROCESSOR_FILES.map(|name| self.folder.join(name));
        let mut processor = read_json_if_present(&whole)?;
        let for_images = match processor.remove("image_processor") {
            Some(Value::Object(inside)) => inside,
            _ => read_json_if_present(&apart)?,
        };
        processor.extend(for_images);
        let mut tower = self.clone();
        tower.config["processor"] = processor.into();
        Ok(tower)
    }
}
