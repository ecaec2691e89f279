//! Which `mmproj` file, the GGUF file of a tower, goes with a model.

/// The types in which such files are published, the best first.
const TYPES: [&str; 4] = ["-f16", "-bf16", "-f32", "-q8-0"];
/// Words that say nothing of which model a file is for.
const GENERIC: [&str; 3] = ["mmproj", "model", "gguf"];

/// A file's name in lower case, with `-` between its words.
fn spelt(path: &str) -> String {
    let name = path.rsplit('/').next().unwrap_or(path);
    name.to_lowercase().replace(|letter: char| !letter.is_alphanumeric(), "-")
}

/// The one among `names` for a `model`. Models often share a folder, so a file that names one must name this one. Such a
/// file comes before one that names none.
pub fn choose<'a>(model: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let model = spelt(model);
    let rank = |name: &'a str| {
        let own = spelt(name);
        let kind = TYPES.iter().position(|kind| own.contains(kind)).unwrap_or(TYPES.len());
        let untyped = TYPES.get(kind).map_or(own.clone(), |kind| own.replace(kind, ""));
        let words = Vec::from_iter(untyped.split('-').filter(|word| !GENERIC.contains(word)));
        let is_for_model = words.iter().all(|word| model.split('-').any(|known| known == *word));
        let is_tower = own.contains("mmproj") && own.ends_with("-gguf") && !own.starts_with('-');
        (is_tower && is_for_model).then_some((std::cmp::Reverse(words.len()), kind, name))
    };
    names.filter_map(rank).min().map(|(_, _, name)| name)
}

#[cfg(test)]
mod tests {
    use super::choose;

    #[test]
    fn a_file_for_another_model_is_never_taken() {
        let names =
            ["mmproj-Big-2B-f16.gguf", "mmproj-Small-1B-Q8_0.gguf", "Small-1B.mmproj-f16.gguf", "._mmproj.gguf"];
        assert_eq!(choose("Small-1B-Q4_K_M.gguf", names.into_iter()), Some("Small-1B.mmproj-f16.gguf"));
        assert_eq!(choose("Big-2B-Q4_0.gguf", names.into_iter()), Some("mmproj-Big-2B-f16.gguf"));
        assert_eq!(choose("Big-9B-Q4_0.gguf", names.into_iter()), None);
    }

    #[test]
    fn a_file_that_names_no_model_serves_any() {
        let names = ["mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-model-f16.gguf", "any-Q4_0.gguf"];
        assert_eq!(choose("any-Q4_0.gguf", names.into_iter()), Some("mmproj-model-f16.gguf"));
    }
}
