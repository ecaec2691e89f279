//! What a path holds: a config, and the tensors in its files' headers.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use hipc_ir::syntax::ContainerKind;
use serde_json::{Map, Value};

use crate::beside;
use crate::catalog::Catalog;
use crate::error::Error;
use crate::file::read_json;
use crate::gguf;
use crate::kind::FileKind;
use crate::scheme::Scheme;
use crate::{safetensors, shards};

/// The files that say what safetensors weights are.
pub const CONFIG_FILES: [&str; 4] =
    ["config.json", "hf_quant_config.json", "quantize_config.json", "quant_config.json"];
/// Those that say how images are prepared: the whole processor's, and that of its part for images.
pub const PROCESSOR_FILES: [&str; 2] = ["processor_config.json", "preprocessor_config.json"];
/// All the files that go with such weights, but for those of sentence-transformers.
pub const SIDE_FILES: [&str; 13] = [
    CONFIG_FILES[0],
    CONFIG_FILES[1],
    CONFIG_FILES[2],
    CONFIG_FILES[3],
    PROCESSOR_FILES[0],
    PROCESSOR_FILES[1],
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
];
/// Where a multimodal config has its text model's keys, and where a program finds the keys that those replace.
pub(crate) const TEXT_CONFIG: &str = "text_config";
pub(crate) const OUTER_CONFIG: &str = "outer_config";

const IS_ADAPTER: &str =
    "this is an adapter, not a model: name the model that it was trained on, and give this with `--lora`";

/// A model's files, opened as far as their config and their headers.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub kind: ContainerKind,
    /// Where the tokenizer and generation settings would be.
    pub folder: PathBuf,
    /// The file that the config came from.
    pub origin: PathBuf,
    /// The names under which a program may list it, the outer config's first.
    pub model_types: Vec<String>,
    /// A GGUF file's keys.
    pub keys: Map<String, Value>,
    pub(crate) config: Value,
    pub(crate) scheme: Scheme,
    /// Absent for a bare config.
    pub(crate) catalog: Option<Catalog>,
    /// Whether the user named the folder, and left it to hipc to choose among its files.
    pub(crate) is_whole_folder: bool,
}

pub(crate) fn names_in(folder: &Path) -> Result<BTreeSet<String>, Error> {
    let entries = std::fs::read_dir(folder).map_err(|error| Error::file(folder, format!("unreadable: {error}")))?;
    Ok(entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect())
}

fn model_type(config: &Map<String, Value>) -> Option<String> {
    config.get("model_type")?.as_str().map(str::to_owned)
}

impl Checkpoint {
    /// Opens a folder, a safetensors or GGUF file, or a bare config. Only headers are read.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        if path.is_dir() {
            return Ok(Self { is_whole_folder: true, ..Self::in_folder(path)? });
        }
        if beside::ADAPTER_FILES.iter().any(|name| path.ends_with(name)) {
            return Err(Error::file(path, IS_ADAPTER));
        }
        match FileKind::of(path)? {
            FileKind::Gguf => Self::from_gguf(path, parent),
            FileKind::Safetensors => {
                let files = safetensors::around(path, parent, &names_in(parent).unwrap_or_default())?;
                Self::with_config(&parent.join("config.json"), parent, Some(files))
            }
            FileKind::Json => Self::with_config(path, parent, None),
        }
    }

    /// Adds the tensors of a safetensors file of the user's own, which are named as the program's steps name them.
    pub fn add_extra_weights(&mut self, path: &Path) -> Result<(), Error> {
        let tensors = safetensors::Files::single(path)?.catalog.tensors;
        let Some(catalog) = &mut self.catalog else {
            return Err(Error::file(path, "extra weights need a model with weights of its own, not a bare config"));
        };
        catalog.extra.extend(tensors.keys().cloned());
        catalog.add(tensors.into_values().collect());
        Ok(())
    }

    /// The same checkpoint, whose files have only their headers. Nothing that binding does then depends on a value.
    pub fn without_values(mut self) -> Self {
        if let Some(catalog) = &mut self.catalog {
            catalog.lacks_values = true;
            if self.scheme.sorts_columns() {
                catalog
                    .warnings
                    .push("headers do not show act-order, so the tape will differ once the weights are here".into());
            }
        }
        self
    }

    fn in_folder(folder: &Path) -> Result<Self, Error> {
        let names = names_in(folder)?;
        let ggufs = gguf::list_models(names.iter().map(String::as_str));
        let has_config = names.contains("config.json");
        let has_adapter = names.contains(beside::ADAPTER_FILES[1]);
        // Safetensors cannot be read without a config. If there is none, any that lie beside a GGUF file are no model.
        let files = if ggufs.is_empty() || has_config { safetensors::in_folder(folder, &names)? } else { None };
        // Nor is an index whose shards have all been deleted.
        let files = files.filter(|files| ggufs.is_empty() || !files.catalog.tensors.is_empty());
        match (files, &ggufs[..]) {
            (None, [only]) => Self::from_gguf(&folder.join(only), folder),
            (None, several @ [_, _, ..]) => {
                Err(Error::file(folder, format!("name one of its GGUF files: {}", several.join(", "))))
            }
            (files, []) if has_adapter && (files.is_none() || !has_config) => Err(Error::file(folder, IS_ADAPTER)),
            (None, []) if !has_config => Err(Error::file(folder, "it holds no safetensors or GGUF file")),
            (files, _) => Self::with_config(&folder.join("config.json"), folder, files),
        }
    }

    fn from_gguf(path: &Path, folder: &Path) -> Result<Self, Error> {
        let files = gguf::open(path, folder)?;
        if files.keys.get("general.type").is_some_and(|kind| kind == "adapter") {
            return Err(Error::file(path, IS_ADAPTER));
        }
        Ok(Self {
            kind: ContainerKind::Gguf,
            folder: folder.to_owned(),
            origin: files.origin,
            model_types: vec![files.architecture],
            keys: files.keys,
            config: files.config,
            scheme: Scheme::Gguf,
            catalog: Some(files.catalog),
            is_whole_folder: false,
        })
    }

    /// A checkpoint whose config is the JSON file `origin`. Without `files` it is a bare config.
    fn with_config(origin: &Path, folder: &Path, files: Option<safetensors::Files>) -> Result<Self, Error> {
        let mut config: Map<String, Value> = read_json(origin)?;
        // A multimodal config nests that of its text model, whose keys take the place of the outer ones.
        let text = config.get(TEXT_CONFIG).and_then(Value::as_object).cloned().unwrap_or_default();
        let model_types = [&config, &text].into_iter().filter_map(model_type).collect();
        if !text.is_empty() {
            config.insert(OUTER_CONFIG.into(), config.clone().into());
        }
        config.extend(text);
        // They belong to the checkpoint, even where a command has no use for them.
        for name in SIDE_FILES.into_iter().chain([shards::INDEX]) {
            hipc_files::protect(&folder.join(name));
        }
        let scheme = Scheme::declared(origin, folder, &config)?;
        let mlx = matches!(scheme, Scheme::Mlx(_)) || files.as_ref().is_some_and(|files| files.mlx);
        Ok(Self {
            kind: if mlx { ContainerKind::Mlx } else { ContainerKind::Safetensors },
            folder: folder.to_owned(),
            origin: origin.to_owned(),
            model_types,
            keys: Map::new(),
            config: Value::Object(config),
            scheme,
            catalog: files.map(|files| files.catalog),
            is_whole_folder: false,
        })
    }

    /// What a message about its weights should name.
    pub fn path(&self) -> &Path {
        if self.kind == ContainerKind::Gguf || !self.has_weights() { &self.origin } else { &self.folder }
    }

    /// A warning that names the files of weights which lie beside the model's own, if there are any.
    pub(crate) fn weights_left_aside(&self) -> Option<String> {
        let read = self.catalog.as_ref()?.files();
        // The first part of a split GGUF file may have keys alone.
        let is_read = |name: &str| self.origin.ends_with(name) || read.iter().any(|file| file.path.ends_with(name));
        // A user who names one file has chosen among the models of its folder, but may still expect an adapter to apply.
        let may_be_meant = |name: &str| beside::is_adapter(name) || (self.is_whole_folder && beside::is_weights(name));
        let mut names = Vec::from_iter(names_in(&self.folder).ok()?);
        // An adapter that has been opened is an input.
        names.retain(|name| may_be_meant(name) && !is_read(name) && !hipc_files::is_input(&self.folder.join(name)));
        // A tower's file is read when an image comes.
        names.retain(|name| !name.to_lowercase().contains("mmproj"));
        names.retain(|name| !safetensors::holds_results(&self.folder.join(name)));
        Some(format!("{}: {}", self.folder.display(), beside::warning(&names)?))
    }

    /// What a message calls the files that its config comes from.
    pub(crate) fn config_files(&self) -> String {
        let origin = self.origin.display();
        if self.config["processor"].is_object() {
            format!("{origin} with its processor's config")
        } else if self.config["modules"].is_object() {
            format!("{origin} with the configs of its modules")
        } else {
            origin.to_string()
        }
    }

    /// What is odd about its files, but harmless.
    pub(crate) fn oddities(&self) -> impl Iterator<Item = String> {
        self.catalog.iter().flat_map(|catalog| catalog.warnings.clone())
    }

    pub fn declares_quantization(&self) -> bool {
        !matches!(self.scheme, Scheme::None)
    }

    pub fn has_weights(&self) -> bool {
        self.catalog.is_some()
    }
}
