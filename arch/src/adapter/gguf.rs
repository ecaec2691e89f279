//! Adapters in GGUF, as the format's own converter writes them.

use std::path::Path;

use hipc_ir::syntax::ContainerKind;
use serde_json::Value;

use super::file::{Adapter, Form, Halves, Pair, Strength, Target};
use crate::catalog::Catalog;
use crate::error::Error;

pub(super) fn open(path: &Path) -> Result<Adapter, Error> {
    let files = crate::gguf::open(path, &path.with_file_name(""))?;
    let key = |name: &str| files.keys.get(name).unwrap_or(&Value::Null);
    if key("general.type") != "adapter" || key("adapter.type") != "lora" {
        return Err(Error::file(path, "this GGUF file is not a LoRA adapter"));
    }
    if !key("adapter.alora.invocation_tokens").is_null() {
        return Err(Error::file(path, "it applies only after certain tokens (aLoRA), which hipc does not do"));
    }
    let strength = match key("adapter.lora.alpha").as_f64() {
        None | Some(0.0) => Strength::One,
        Some(alpha) => Strength::OverRank { alpha: alpha as f32 },
    };
    let mut halves = Halves::default();
    let mut replacements = Catalog::default();
    for (name, stored) in files.catalog.tensors {
        match name.rsplit_once('.') {
            Some((weight, "lora_a")) => halves.add(weight, 0, stored),
            Some((weight, "lora_b")) => halves.add(weight, 1, stored),
            _ => replacements.add(vec![stored]),
        }
    }
    let pair = |(weight, [a, b]): (String, [_; 2])| {
        let module = weight.strip_suffix(".weight").unwrap_or(&weight).to_owned();
        Pair { a, b, form: Form::Product, targets: vec![Target { module, strength }], magnitudes: None }
    };
    let pairs = halves.into_pairs().map_err(|cause| Error::file(path, cause))?.into_iter().map(pair).collect();
    Ok(Adapter { path: path.to_owned(), kind: ContainerKind::Gguf, pairs, replacements })
}
