//! What a Hugging Face id names: a repository, and which of its files.

use std::path::PathBuf;

use anyhow::{Result, bail};
use hipc_arch::{SIDE_FILES, list_gguf_models};

const INDEX: &str = "model.safetensors.index.json";

/// `owner/name`, or `owner/name:choice` for one of a repository's GGUF files.
#[derive(Debug, PartialEq)]
pub(crate) struct Id<'a> {
    pub(super) owner: &'a str,
    pub(super) name: &'a str,
    choice: Option<&'a str>,
}

/// The files of one model.
pub(super) struct Selection<'f> {
    pub files: Vec<&'f str>,
    /// The first part, if it is a GGUF model.
    gguf: Option<&'f str>,
}

impl Selection<'_> {
    /// The path to open, in a folder that has the files.
    pub fn path_in(&self, folder: PathBuf) -> PathBuf {
        match self.gguf {
            Some(first) => folder.join(first),
            None => folder,
        }
    }
}

impl<'a> Id<'a> {
    /// Gives nothing for what looks like a path.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (repository, choice) =
            text.split_once(':').map_or((text, None), |(repository, choice)| (repository, Some(choice)));
        let (owner, name) = repository.split_once('/')?;
        let plain = |part: &str| {
            part.starts_with(char::is_alphanumeric)
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_file = [".json", ".safetensors", ".gguf"].iter().any(|ending| name.ends_with(ending));
        (plain(owner) && plain(name) && !is_file).then_some(Self { owner, name, choice })
    }

    /// The files to fetch: side files and safetensors, or the parts of one GGUF model.
    pub(super) fn select<'f>(&self, files: &'f [String]) -> Result<Selection<'f>> {
        let names = || files.iter().map(String::as_str);
        let top_weights = |name: &&str| !name.contains('/') && (name.ends_with(".safetensors") || *name == INDEX);
        if self.choice.is_none() && names().any(|name| top_weights(&name)) {
            // Some repositories hold the same weights twice, for other loaders.
            let usual = names().any(|name| name == INDEX || name == "model.safetensors");
            let weights = names().filter(top_weights).filter(|name| !usual || name.starts_with("model"));
            return Ok(Selection {
                files: names().filter(|name| SIDE_FILES.contains(name)).chain(weights).collect(),
                gguf: None,
            });
        }
        let stem =
            |name: &'f str| name.rsplit_once("-00001-of-").map_or(name.trim_end_matches(".gguf"), |split| split.0);
        let all = list_gguf_models(names());
        let fits = |name: &&'f str| {
            let Some(choice) = self.choice else { return true };
            let stem = stem(name).to_lowercase();
            *name == choice
                || stem
                    .strip_suffix(&choice.to_lowercase())
                    .is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.', '/']))
        };
        match all.iter().copied().filter(fits).collect::<Vec<_>>()[..] {
            [model] => {
                let is_part = |name: &str| {
                    model.contains("-00001-of-")
                        && name
                            .strip_prefix(stem(model))
                            .is_some_and(|rest| rest.starts_with("-0") && rest.contains("-of-"))
                };
                Ok(Selection {
                    files: names().filter(|&name| name == model || is_part(name)).collect(),
                    gguf: Some(model),
                })
            }
            _ if all.is_empty() => {
                bail!("it has no {} files", if self.choice.is_some() { "GGUF" } else { "safetensors or GGUF" })
            }
            _ => bail!(
                "choose one GGUF file, as `{}/{}:Q4_K_M` or by its whole name:\n  {}",
                self.owner,
                self.name,
                all.join("\n  ")
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Id;

    fn select(id: &str, files: &str) -> String {
        let files: Vec<_> = files.split_whitespace().map(str::to_owned).collect();
        Id::parse(id)
            .unwrap()
            .select(&files)
            .map_or_else(|error| error.to_string(), |selection| selection.files.join(" "))
    }

    #[test]
    fn paths_are_not_ids() {
        for path in ["model", "./a/b", "/a/b", "a/b/c", "a/model.gguf", "a/config.json", "../b", "a/"] {
            assert_eq!(Id::parse(path), None, "{path}");
        }
    }

    #[test]
    fn only_the_needed_files_are_fetched() {
        let files =
            "README.md config.json consolidated.safetensors model.safetensors onnx/model.safetensors tokenizer.json";
        assert_eq!(select("a/b", files), "config.json tokenizer.json model.safetensors");
    }

    #[test]
    fn a_choice_picks_one_gguf_model_with_all_its_parts() {
        let files = "m-Q4_K_M.gguf m-IQ4_NL.gguf m-BF16.gguf m-F16.gguf mmproj-F16.gguf Q8_0/m-Q8_0-00001-of-00002.gguf Q8_0/m-Q8_0-00002-of-00002.gguf";
        assert_eq!(select("a/b:q4_k_m", files), "m-Q4_K_M.gguf");
        assert_eq!(select("a/b:F16", files), "m-F16.gguf");
        assert_eq!(select("a/b:m-BF16.gguf", files), "m-BF16.gguf");
        assert_eq!(select("a/b:Q8_0", files), "Q8_0/m-Q8_0-00001-of-00002.gguf Q8_0/m-Q8_0-00002-of-00002.gguf");
        assert_eq!(select("a/b", "only.gguf mmproj.gguf"), "only.gguf");
        for unclear in ["a/b", "a/b:Q4_NL"] {
            let listed = select(unclear, files);
            assert!(
                listed.contains("choose one") && listed.contains("m-IQ4_NL.gguf") && !listed.contains("mmproj"),
                "{listed}"
            );
        }
    }
}
