//! How much of a checkpoint a program explains, for choosing where a new program should start.

use hipc_ir::syntax::{ContainerKind, Program, Role};
use serde_json::Value;

use crate::bind::Binder;
use crate::checkpoint::Checkpoint;
use crate::error::Error;
use crate::model;
use crate::names::{Names, after};
use crate::programs;

/// Config keys that no forward pass reads, whole and by their endings.
const BOOKKEEPING: [&str; 12] = [
    "architectures",
    "model_type",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "use_cache",
    "initializer_range",
    "auto_map",
    "_name_or_path",
    "quantization",
    "pretraining_tp",
    "output_router_logits",
];
const BOOKKEEPING_ENDINGS: [&str; 6] = ["_token_id", "_token_index", "dropout", "_pdrop", "_config", "_loss_coef"];

#[derive(Debug, Default)]
pub struct Survey {
    pub program: &'static str,
    /// Whether the program lists the model type.
    pub listed: bool,
    /// Why it cannot be expanded for this config, in which case tensors were not compared.
    pub refusal: Option<String>,
    /// Tensors that no step uses, with their shapes.
    pub unexpected: Vec<String>,
    /// Tensors that steps need and the checkpoint lacks, or has in another shape.
    pub unmet: Vec<String>,
    /// Config keys that it never mentions, with their values.
    pub keys: Vec<String>,
}

impl Survey {
    /// The built-in program that leaves the least unexplained.
    pub fn nearest(checkpoint: &Checkpoint) -> Result<Survey, Error> {
        let all = hipc_programs::names()
            .map(|name| Ok(Self::new(name, &programs::load(name)?, checkpoint)))
            .collect::<Result<Vec<_>, Error>>()?;
        let distance = |survey: &Survey| {
            (!survey.listed, survey.refusal.is_some(), survey.unexpected.len() + survey.unmet.len(), survey.keys.len())
        };
        all.into_iter()
            .flatten()
            .min_by_key(distance)
            .ok_or_else(|| Error::file(&checkpoint.origin, "no built-in program reads such files"))
    }

    fn new(name: &'static str, program: &Program, checkpoint: &Checkpoint) -> Option<Survey> {
        let container = program.containers.get(&checkpoint.kind).filter(|_| program.role() == Role::Model)?;
        let listed = checkpoint.model_types.first().is_some_and(|found| container.model_types.contains(found));
        let mut survey = Survey { program: name, listed, ..Survey::default() };
        let mentioned = container.keys();
        for (key, value) in leaves(&checkpoint.config, checkpoint.kind == ContainerKind::Gguf) {
            let idle = BOOKKEEPING.contains(&key.as_str())
                || BOOKKEEPING_ENDINGS.iter().any(|ending| key.ends_with(ending))
                || value.is_null();
            if !idle && !mentioned.iter().any(|path| after(&key, path).or(after(path, &key)).is_some()) {
                survey.keys.push(format!("{key} = {}", String::from_iter(value.to_string().chars().take(80))));
            }
        }
        let names = Names::new(&container.rules, checkpoint.catalog.as_ref());
        let (graph, catalog) =
            match (model::expand_for(None, program, container, checkpoint, &names), &checkpoint.catalog) {
                (Ok(graph), Some(catalog)) => (graph, catalog),
                (expanded, _) => return Some(Survey { refusal: expanded.err().map(|report| report.0), ..survey }),
            };
        let mut binder = Binder::new(&graph, &names, catalog, &checkpoint.scheme);
        survey.unmet = graph
            .tensors
            .iter()
            .filter_map(|tensor| binder.bind(tensor).err())
            .flatten()
            .filter_map(|problem| problem.message())
            .collect();
        let unclaimed = names.files.iter().filter(|(name, _)| {
            !binder.claimed.contains(name.as_str()) && !graph.unused.iter().any(|unused| after(name, unused).is_some())
        });
        survey.unexpected =
            unclaimed.filter_map(|(_, file)| Some(format!("{file} {:?}", catalog.tensors.get(*file)?.shape))).collect();
        Some(survey)
    }
}

/// A config's entries. With `nested`, those of its tables in their place.
fn leaves(config: &Value, nested: bool) -> Vec<(String, &Value)> {
    let entries = config.as_object().into_iter().flatten().flat_map(|(key, value)| match value {
        Value::Object(_) if nested => {
            leaves(value, true).into_iter().map(|(inner, value)| (format!("{key}.{inner}"), value)).collect()
        }
        _ => vec![(key.clone(), value)],
    });
    entries.collect()
}
