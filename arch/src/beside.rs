//! Files of weights that lie beside a model's own, and that hipc does not read.

use wildmatch::WildMatch;

/// What PEFT saves of an adapter: its config, and its matrices.
pub const ADAPTER_FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];

const WEIGHTS: [&str; 5] = ["*.safetensors", "*.gguf", "pytorch_model*.bin", "model*.pt", "consolidated*.pth"];
const ADAPTERS: [&str; 3] = ["adapter*.safetensors", "adapter*.bin", "*lora*.gguf"];
/// Names that a warning lists. The rest are only counted.
const MOST_NAMED: usize = 4;

/// A name that starts with a dot is a tool's own note about a file.
fn matches(patterns: &[&str], name: &str) -> bool {
    !name.starts_with('.') && patterns.iter().any(|pattern| WildMatch::new_case_insensitive(pattern).matches(name))
}

pub(crate) fn is_weights(name: &str) -> bool {
    matches(&WEIGHTS, name)
}

/// Whether a file's name is that of a LoRA adapter's weights.
pub fn is_adapter(name: &str) -> bool {
    matches(&ADAPTERS, name)
}

/// What to say of files that are not read, if there are any.
pub fn warning(names: &[String]) -> Option<String> {
    if names.is_empty() {
        return None;
    }
    let (named, others) = names.split_at(names.len().min(MOST_NAMED));
    let mut text = format!("these weights are not read: {}", named.join(", "));
    if !others.is_empty() {
        text += &format!(" and {} more", others.len());
    }
    if names.iter().any(|name| is_adapter(name)) {
        text += ". An adapter is applied only if `--lora` names it";
    }
    Some(text)
}
