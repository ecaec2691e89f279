//! Which families' files have been run by another engine. `programs/cases/written.py` keeps the record.

use std::collections::BTreeMap;

use hipc_arch::Checkpoint;
use hipc_dispatch::warn;
use hipc_ir::syntax::ContainerKind;
use serde::Deserialize;

/// The outcome for each model type that has been tried.
#[derive(Deserialize)]
struct Record {
    /// The engine's name.
    engine: String,
    agrees: Vec<String>,
    /// Each with what goes wrong.
    differs: BTreeMap<String, String>,
}

/// A file that is made from a GGUF file has that one's keys and names, and so runs wherever that did.
pub fn warn_unless_it_agrees(checkpoint: &Checkpoint) {
    let record = hipc_programs::file("tried-when-written.json").expect("it is built in");
    let Record { engine, agrees, differs } = serde_json::from_str(record).expect("it fits its schema");
    let types = &checkpoint.model_types;
    if checkpoint.kind == ContainerKind::Gguf || types.iter().any(|listed| agrees.contains(listed)) {
        return;
    }
    match types.iter().find_map(|listed| differs.get(listed)) {
        Some(reason) => warn(format_args!("hipc will run the file, but {engine} may not. {reason}")),
        None => {
            warn(format_args!("hipc will run the file, but no file of this model type has been tried with {engine}"))
        }
    }
}
