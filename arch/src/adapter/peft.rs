//! Adapters as PEFT saves them: `adapter_config.json`, and safetensors.

use std::collections::BTreeMap;
use std::path::Path;

use fancy_regex::Regex;
use hipc_ir::syntax::{ContainerKind, ends_in};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::file::{Adapter, Form, Halves, Pair, Strength, Target};
use crate::beside::ADAPTER_FILES;
use crate::catalog::{Catalog, Stored};
use crate::error::Error;
use crate::file::read_json;
use crate::safetensors::Files;

/// What PEFT puts before the model's own names.
const PREFIX: &str = "base_model.model.";
/// The segment under which a wrapper keeps the module that it wraps.
const WRAPPED: &str = ".base_layer";
/// Keys that change the mathematics if they are set, each with what it does.
const REFUSED: [(&str, &str); 6] = [
    ("alora_invocation_tokens", "applies the adapter only after certain tokens"),
    ("layer_replication", "repeats layers"),
    ("use_qalora", "pools the adapter's input"),
    ("lora_bias", "gives the adapter a bias of its own"),
    ("trainable_token_indices", "changes single tokens' embeddings"),
    ("arrow_config", "routes among adapters"),
];
/// The ways to start training that leave the model's own weights as they are. The others, such as PiSSA, take a part out of
/// them, and the adapter is then one for those changed weights.
const PLAIN_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

/// The part of the config that hipc reads.
#[derive(Deserialize)]
struct Config {
    peft_type: String,
    lora_alpha: Option<f32>,
    use_rslora: Option<bool>,
    /// From a regular expression for the end of a module's name, to that module's alpha. The first that matches counts.
    alpha_pattern: Option<Map<String, Value>>,
    /// Weights that are no module's own, such as stacked experts.
    target_parameters: Option<Vec<String>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Config {
    fn refuse_what_is_not_lora(&self) -> Result<(), String> {
        if !self.peft_type.eq_ignore_ascii_case("lora") {
            return Err(format!("its `peft_type` is {}, and hipc applies only LORA", self.peft_type));
        }
        let is_set = |key: &str| self.others.get(key).is_some_and(|value| !value.is_null() && value != false);
        if let Some((key, what)) = REFUSED.iter().find(|(key, _)| is_set(key)) {
            return Err(format!("`{key}` {what}, which hipc does not do"));
        }
        if let Some(start) = self.others.get("init_lora_weights").and_then(Value::as_str)
            && !PLAIN_STARTS.contains(&start.to_lowercase().as_str())
        {
            return Err(format!(
                "`init_lora_weights` is {start}, which changes the model's own weights: save it as plain LoRA"
            ));
        }
        Ok(())
    }

    fn strengths(&self) -> Result<Strengths, String> {
        let pattern = |(pattern, alpha): (&String, &Value)| {
            let wrong = |cause: &dyn std::fmt::Display| format!("`alpha_pattern` has `{pattern}`: {cause}");
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|error| wrong(&error))?;
            Ok((regex, alpha.as_f64().ok_or_else(|| wrong(&"its alpha is no number"))? as f32))
        };
        Ok(Strengths {
            patterns: self.alpha_pattern.iter().flatten().map(pattern).collect::<Result<_, String>>()?,
            // This is PEFT's default.
            alpha: self.lora_alpha.unwrap_or(8.0),
            over_root: self.use_rslora == Some(true),
        })
    }

    /// The targeted parameters that a module may have.
    fn parameters_of(&self, module: &str) -> Vec<String> {
        let own = |target: &String| {
            let parameter = format!("{module}.{}", target.rsplit('.').next()?);
            ends_in(&parameter, target).then_some(parameter)
        };
        self.target_parameters.iter().flatten().filter_map(own).collect()
    }
}

/// The strength of each module's pair.
struct Strengths {
    patterns: Vec<(Regex, f32)>,
    alpha: f32,
    over_root: bool,
}

impl Strengths {
    /// `name` is a module's, or a parameter's.
    fn target(&self, name: &str) -> Target {
        let matched = self.patterns.iter().find(|(regex, _)| regex.is_match(name).unwrap_or(false));
        let alpha = matched.map_or(self.alpha, |(_, alpha)| *alpha);
        let strength = if self.over_root { Strength::OverRootOfRank { alpha } } else { Strength::OverRank { alpha } };
        Target { module: name.strip_suffix(".weight").unwrap_or(name).to_owned(), strength }
    }
}

/// `weights` is the safetensors file, beside which the config lies.
pub(super) fn open(weights: &Path) -> Result<Adapter, Error> {
    let origin = weights.with_file_name(ADAPTER_FILES[0]);
    let config: Config = read_json(&origin)?;
    let strengths = config.refuse_what_is_not_lora().and_then(|()| config.strengths());
    let strengths = strengths.map_err(|cause| Error::file(&origin, cause))?;

    let mut halves = Halves::default();
    let mut magnitudes = BTreeMap::new();
    let mut replacements = Catalog::default();
    for (name, stored) in Files::single(weights)?.catalog.tensors {
        let name = name.strip_prefix(PREFIX).unwrap_or(&name);
        match name.split_once(".lora_") {
            Some((module, "A.weight" | "embedding_A")) => halves.add(module, 0, stored),
            Some((module, "B.weight" | "embedding_B")) => halves.add(module, 1, stored),
            Some((module, "magnitude_vector" | "magnitude_vector.weight")) => {
                _ = magnitudes.insert(module.to_owned(), stored)
            }
            _ => replacements.add(vec![Stored { name: name.replace(WRAPPED, ""), ..stored }]),
        }
    }
    let mut pairs = Vec::new();
    for (module, [a, b]) in halves.into_pairs().map_err(|cause| Error::file(weights, cause))? {
        let magnitudes = magnitudes.remove(&module);
        // Each further parameter of one module wraps it once more.
        let module = module.trim_end_matches(WRAPPED);
        let parameters = config.parameters_of(module);
        let (form, names) = if a.name.ends_with("embedding_A") {
            (Form::Table, vec![module.to_owned()])
        } else if parameters.is_empty() {
            (Form::Product, vec![module.to_owned()])
        } else {
            (Form::Parameter, parameters)
        };
        pairs.push(Pair { a, b, form, targets: names.iter().map(|name| strengths.target(name)).collect(), magnitudes });
    }
    if let Some(alone) = magnitudes.values().next() {
        return Err(Error::file(weights, format!("`{}` has no pair of matrices", alone.name)));
    }
    Ok(Adapter { path: weights.to_owned(), kind: ContainerKind::Safetensors, pairs, replacements })
}
