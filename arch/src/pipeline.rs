//! What sentence-transformers saves beside an encoder: the modules that follow it, and how its texts are prepared.

use std::path::{Component, Path};

use hipc_ir::syntax::ContainerKind;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::catalog::Stored;
use crate::checkpoint::Checkpoint;
use crate::error::Error;
use crate::file::{read_json, read_json_if_present};
use crate::safetensors;

const MODULES: &str = "modules.json";
const MODEL_CONFIG: &str = "config_sentence_transformers.json";
const ENCODER_CONFIG: &str = "sentence_bert_config.json";
/// The key of a config under which a program finds all this.
const KEY: &str = "modules";
/// The kinds of module that a program can be told of, in the order in which they must come. Only `Dense` may repeat.
const KINDS: [&str; 4] = ["Transformer", "Pooling", "Dense", "Normalize"];
/// transformers gives a tokenizer that has no limit a huge one.
const LARGEST_LENGTH: u64 = 1 << 24;

/// One entry of `modules.json`.
#[derive(Deserialize)]
struct Module {
    path: String,
    r#type: String,
}

/// How the texts of an encoder are prepared, beside their tokenizer.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct TextSettings {
    /// What may go before a text, by name.
    pub prompts: Map<String, Value>,
    pub default_prompt_name: Option<String>,
    pub do_lower_case: bool,
}

impl Module {
    /// Its class, without the package.
    fn kind(&self) -> &str {
        self.r#type.rsplit('.').next().unwrap_or_default()
    }
}

/// Whether a path in a repository is one of these files.
pub fn is_pipeline_file(path: &str) -> bool {
    let Some((folder, name)) = path.split_once('/') else {
        return [MODULES, MODEL_CONFIG, ENCODER_CONFIG].contains(&path);
    };
    let is_module =
        folder.split_once('_').is_some_and(|(number, kind)| number.parse::<u8>().is_ok() && KINDS.contains(&kind));
    is_module && ["config.json", "model.safetensors"].contains(&name)
}

impl Checkpoint {
    /// Whether it says how its rows are pooled, which a model that generates text does not.
    pub fn declares_pooling(&self) -> bool {
        if self.kind == ContainerKind::Gguf {
            return self.config["pooling_type"].as_u64().is_some_and(|kind| kind > 0);
        }
        let path = self.folder.join(MODULES);
        // A damaged list counts, so that its fault is reported.
        let pools = |modules: Vec<Module>| modules.iter().any(|module| module.kind() == "Pooling");
        hipc_files::is_present(&path) && read_json(&path).map_or(true, pools)
    }

    /// A warning, if the checkpoint of an embedder does not say how it pools.
    pub(crate) fn lack_of_modules(&self) -> Option<String> {
        let is_unsaid = self.kind != ContainerKind::Gguf && self.config[KEY].is_null() && self.has_weights();
        let assumed = "so its rows are pooled as is usual for its class, and not normalized";
        is_unsaid.then(|| format!("{}: it has no {MODULES}, {assumed}", self.folder.display()))
    }

    /// The same checkpoint as an encoder's program sees it. Its config gains `modules`, and its tensors those of the modules.
    pub fn for_encoder(mut self) -> Result<Self, Error> {
        let path = self.folder.join(MODULES);
        if self.kind == ContainerKind::Gguf || !hipc_files::is_present(&path) {
            return Ok(self);
        }
        let modules: Vec<Module> = read_json(&path)?;
        check_order(&modules).map_err(|cause| Error::file(&path, cause))?;
        let config_of = |module: &Module| read_json::<Value>(&self.folder.join(&module.path).join("config.json"));
        let of_kind = |kind: &'static str| modules.iter().filter(move |module| module.kind() == kind);
        self.config[KEY] = json!({
            "pooling": of_kind("Pooling").next().map(config_of).transpose()?,
            "dense": of_kind("Dense").map(config_of).collect::<Result<Vec<_>, _>>()?,
            "normalize": of_kind("Normalize").next().is_some(),
            "model": read_json_if_present(&self.folder.join(MODEL_CONFIG))?,
            "max_length": self.max_length()?,
        });
        let Some(catalog) = &mut self.catalog else { return Ok(self) };
        for (nth, module) in of_kind("Dense").enumerate() {
            let file = safetensors::Files::single(&self.folder.join(&module.path).join("model.safetensors"))?;
            let renamed = |tensor: Stored| Stored { name: format!("dense.{nth}.{}", tensor.name), ..tensor };
            catalog.add(file.catalog.tensors.into_values().map(renamed).collect());
        }
        Ok(self)
    }

    fn max_length(&self) -> Result<Option<u64>, Error> {
        let length_in = |file: &str, key: &str| {
            let config = read_json_if_present(&self.folder.join(file))?;
            Ok::<_, Error>(config.get(key).and_then(Value::as_u64).filter(|&length| length <= LARGEST_LENGTH))
        };
        Ok(length_in(ENCODER_CONFIG, "max_seq_length")?.or(length_in("tokenizer_config.json", "model_max_length")?))
    }

    /// A GGUF file has none of them.
    pub fn text_settings(&self) -> Result<TextSettings, Error> {
        if self.kind == ContainerKind::Gguf {
            return Ok(TextSettings::default());
        }
        let read = |name: &str| {
            let path = self.folder.join(name);
            let mut keys = read_json_if_present(&path)?;
            keys.retain(|_, value| !value.is_null());
            TextSettings::deserialize(Value::Object(keys)).map_err(|error| Error::file(&path, error))
        };
        Ok(TextSettings { do_lower_case: read(ENCODER_CONFIG)?.do_lower_case, ..read(MODEL_CONFIG)? })
    }
}

/// Says why a program could not be told of these modules.
fn check_order(modules: &[Module]) -> Result<(), String> {
    let mut next = 0;
    for module in modules {
        let kind = module.kind();
        let Some(place) = KINDS.iter().position(|&known| known == kind) else {
            return Err(format!("the module `{}` is none of {}", module.r#type, KINDS.join(", ")));
        };
        if place < next {
            return Err(format!("its `{kind}` is out of the order {}", KINDS.join(", ")));
        }
        next = if kind == "Dense" { place } else { place + 1 };
        if !Path::new(&module.path).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(format!("the path `{}` leaves the model's folder", module.path));
        }
    }
    Ok(())
}
