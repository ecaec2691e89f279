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
        tower.config["image_tokens"] = image_tokens.into();
        Ok(tower)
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
        found.ok_or_else(|| Error::file(&self.origin, "it has no mmproj file beside it; --mmproj names one"))
    }

    /// Its model type is that of its projector.
    fn of_mmproj(path: &Path) -> Result<Self, Error> {
        let tower = Self::open(path)?;
        let projector = tower.config["vision"]["projector_type"].as_str().or(tower.config["projector_type"].as_str());
        let Some(projector) = projector.map(str::to_owned) else {
            return Err(Error::file(path, "it is no mmproj file for images: it has no `clip.projector_type`"));
        };
        Ok(Self { model_types: vec![projector], ..tower })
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

    /// Changes with its config, and whenever a file of its weights is written.
    pub fn stamp(&self) -> String {
        let files = self.catalog.iter().flat_map(|catalog| catalog.files());
        format!("{} {}", self.config, String::from_iter(files.map(|file| file.stamp())))
    }
}
