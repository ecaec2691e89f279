//! Which of a repository's files an id names.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use hipc_arch::shards::{self, INDEX, Index};
use hipc_arch::{ADAPTER_FILES, PartName, SIDE_FILES, is_pipeline_file, list_gguf_models, mmproj};

use super::id::Id;
use crate::located::Need;

/// What a repository of several GGUF models means with no choice given.
const USUAL_CHOICE: &str = "Q4_K_M";
/// What quantizers put before a type's name, for a recipe of their own.
const RECIPES: [&str; 2] = ["ud-", "i1-"];

/// The files of one model, or of one adapter.
#[derive(Debug)]
pub(super) struct Selection {
    /// Configs, the tokenizer, the index, and an encoder's modules or a GGUF model's tower.
    pub side_files: Vec<String>,
    /// An index may name some that the repository lacks.
    pub weights: Vec<String>,
    pub is_gguf: bool,
}

impl Selection {
    pub fn files(&self) -> impl Iterator<Item = &String> {
        self.side_files.iter().chain(&self.weights)
    }

    /// The path to open, in a folder that has the files.
    pub fn path_in(&self, folder: &Path) -> PathBuf {
        if self.is_gguf { folder.join(&self.weights[0]) } else { folder.to_owned() }
    }

    pub fn is_adapter(&self) -> bool {
        self.side_files.iter().any(|name| name == ADAPTER_FILES[0])
    }

    /// A GGUF model, from the name of its only or its first file.
    pub fn of_gguf(first: &str) -> Self {
        let weights = PartName::parse(first).map_or_else(|| vec![first.to_owned()], |part| part.all().collect());
        Self { side_files: Vec::new(), weights, is_gguf: true }
    }
}

/// The files to fetch among `names`. `read_index` is called only if they have an index, and it matters.
pub(super) fn select(
    id: &Id,
    need: Need,
    names: &[String],
    read_index: impl FnOnce() -> Result<Index>,
) -> Result<Selection> {
    let names = BTreeSet::from_iter(names.iter().map(String::as_str));
    let wants_adapter = matches!(need, Need::Adapter);
    if id.choice.is_none() {
        let found = if wants_adapter { adapter(&names) } else { safetensors(&names, read_index)?.or(adapter(&names)) };
        if let Some(selection) = found {
            return Ok(selection);
        }
    }
    let models = list_gguf_models(names.iter().copied());
    let chosen = match (&id.choice, &models[..]) {
        // A drafter is no model, but its whole name may ask for it. So may that of any part.
        (Some(choice), _) if choice.ends_with(".gguf") && names.contains(choice.as_str()) => vec![choice.as_str()],
        (Some(_), []) => bail!("it has no GGUF files, and safetensors are taken only from the top of a repository"),
        (None, []) if wants_adapter => bail!("it has no adapter"),
        (None, []) => bail!("it has no safetensors or GGUF files"),
        (None, [only]) => vec![*only],
        (choice, _) => fitting(&models, choice.as_deref().unwrap_or(USUAL_CHOICE)),
    };
    let [first] = chosen[..] else {
        let listed = if chosen.is_empty() { &models } else { &chosen }.join("\n  ");
        bail!("choose one GGUF file, as `{}:Q8_0` or by its whole name:\n  {listed}", id.repository())
    };
    let mut selection = Selection::of_gguf(first);
    if matches!(need, Need::Weights { with_tower: true, .. }) {
        selection.side_files.extend(mmproj::choose(first, names.iter().copied()).map(str::to_owned));
    }
    Ok(selection)
}

/// A model in safetensors.
pub(super) fn safetensors(
    names: &BTreeSet<&str>,
    read_index: impl FnOnce() -> Result<Index>,
) -> Result<Option<Selection>> {
    let index = names.contains(INDEX).then(read_index).transpose()?;
    let has_config = names.contains(SIDE_FILES[0]);
    let weights = match shards::choose(names, index.as_ref()) {
        Ok(weights) => weights,
        Err(cause) if has_config => return Err(anyhow!("it has no {INDEX}, so {cause}")),
        Err(_) => Vec::new(),
    };
    // A repository of GGUF files may keep the config and the index of the model that they were made from.
    if has_config && weights.iter().any(|shard| names.contains(shard.as_str())) {
        let present = SIDE_FILES.into_iter().chain([INDEX]).filter(|name| names.contains(name));
        let present = present.chain(names.iter().copied().filter(|name| is_pipeline_file(name)));
        return Ok(Some(Selection { side_files: present.map(str::to_owned).collect(), weights, is_gguf: false }));
    }
    Ok(None)
}

/// An adapter as PEFT saves it.
pub(super) fn adapter(names: &BTreeSet<&str>) -> Option<Selection> {
    let [config, matrices] = ADAPTER_FILES;
    let adapter = Selection { side_files: vec![config.to_owned()], weights: vec![matrices.to_owned()], is_gguf: false };
    (names.contains(config) && names.contains(matrices)).then_some(adapter)
}

/// A GGUF model's name without its extension and the number of its part.
fn stem(name: &str) -> &str {
    PartName::parse(name).map_or_else(|| name.rsplit_once('.').map_or(name, |split| split.0), |part| part.stem)
}

/// The models whose names end in the choice, or whose folders are it.
pub(super) fn fitting<'a>(models: &[&'a str], choice: &str) -> Vec<&'a str> {
    let choice = choice.to_lowercase();
    let before_choice = |name: &str| stem(name).to_lowercase().strip_suffix(&choice).map(str::to_owned);
    let ending_after = |separators: &[char]| {
        let fits = |name: &&str| before_choice(name).is_some_and(|rest| rest.is_empty() || rest.ends_with(separators));
        Vec::from_iter(models.iter().copied().filter(fits))
    };
    let mut fitting = ending_after(&['-', '.', '/']);
    // `m-Q4_K_M` is meant before `m-UD-Q4_K_M`.
    let starts = Vec::from_iter(fitting.iter().filter_map(|name| before_choice(name)));
    let is_recipe =
        |own: String| starts.iter().any(|plain| RECIPES.iter().any(|recipe| own == format!("{plain}{recipe}")));
    fitting.retain(|name| !before_choice(name).is_some_and(is_recipe));
    if fitting.is_empty() {
        let is_in_folder =
            |name: &&str| name.to_lowercase().rsplit_once('/').is_some_and(|(folder, _)| folder == choice);
        fitting = models.iter().copied().filter(is_in_folder).collect();
    }
    if fitting.is_empty() { ending_after(&['_']) } else { fitting }
}

#[cfg(test)]
mod tests {
    use super::{Id, Need};

    fn select(id: &str, files: &str) -> String {
        select_for(Need::Weights { vet: &|_| Ok(()), with_tower: false }, id, files)
    }

    fn select_for(need: Need, id: &str, files: &str) -> String {
        let files: Vec<_> = files.split_whitespace().map(str::to_owned).collect();
        match super::select(&Id::parse(id).unwrap(), need, &files, || unreachable!("these have no index")) {
            Ok(selection) => Vec::from_iter(selection.files().cloned()).join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn only_the_needed_files_are_fetched() {
        let files =
            "README.md config.json consolidated.safetensors model.safetensors onnx/model.safetensors tokenizer.json";
        assert_eq!(select("a/b", files), "config.json tokenizer.json model.safetensors");
        let adapter = "adapter_config.json adapter_model.safetensors";
        assert_eq!(select("a/b", &format!("{adapter} tokenizer.json training_args.bin")), adapter);
    }

    #[test]
    fn an_encoders_modules_come_with_it() {
        let modules = "1_Pooling/config.json 2_Dense/config.json 2_Dense/model.safetensors modules.json";
        let others = "2_Dense/pytorch_model.bin openvino/config.json";
        let selected = select("a/b", &format!("config.json model.safetensors {modules} {others}"));
        assert_eq!(selected, format!("config.json {modules} model.safetensors"));
    }

    #[test]
    fn a_gguf_model_comes_with_its_own_tower() {
        assert_eq!(
            select_for(Need::ANYTHING, "a/b", "m-Q8_0.gguf mmproj-m-f16.gguf mmproj-other-f16.gguf"),
            "mmproj-m-f16.gguf m-Q8_0.gguf"
        );
    }

    #[test]
    fn a_choice_picks_one_gguf_model_with_all_its_parts() {
        let parts = "Q8_0/m-Q8_0-00001-of-00002.gguf Q8_0/m-Q8_0-00002-of-00002.gguf";
        let files =
            &format!("m-Q4_K_M.gguf m-UD-Q4_K_M.gguf m-IQ4_NL.gguf m-BF16.gguf m-F16.gguf mmproj-F16.gguf {parts}");
        assert_eq!(select("a/b", files), "m-Q4_K_M.gguf");
        assert_eq!(select("a/b:q4_k_m", files), "m-Q4_K_M.gguf");
        assert_eq!(select("a/b:UD-Q4_K_M", files), "m-UD-Q4_K_M.gguf");
        assert_eq!(select("a/b:F16", files), "m-F16.gguf");
        assert_eq!(select("a/b:m-BF16.gguf", files), "m-BF16.gguf");
        assert_eq!(select("a/b:Q8_0", files), parts);
        assert_eq!(select("a/b:Q8_0/m-Q8_0-00002-of-00002.gguf", files), parts);
        for (unclear, files) in [("a/b", "m-IQ4_NL.gguf m-F16.gguf mmproj-F16.gguf"), ("a/b:Q4_NL", files)] {
            let listed = select(unclear, files);
            assert!(
                listed.contains("choose one") && listed.contains("m-IQ4_NL.gguf") && !listed.contains("mmproj"),
                "{listed}"
            );
        }
    }

    #[test]
    fn a_choice_never_decides_between_two_models() {
        assert!(select("a/b", "m-Q4_K_M.gguf m-chat-Q4_K_M.gguf").contains("choose one"));
        assert_eq!(select("a/b:Q8_0", "m-Q8_0.gguf x_Q8_0.gguf"), "m-Q8_0.gguf");
        assert_eq!(select("a/b:Q8_0", "m-F16.gguf x_Q8_0.gguf"), "x_Q8_0.gguf");
        assert_eq!(select("a/b", "m-00001-of-00000.gguf"), "m-00001-of-00000.gguf");
    }

    #[test]
    fn companions_are_not_models_unless_they_are_alone_or_named() {
        let files =
            "m-MTP-Q8_0.gguf mtp-m-Q8_0.gguf MTP/dflash-m-Q8_0.gguf m.imatrix.gguf m.mmproj-Q8_0.gguf ._m-Q8_0.gguf";
        assert_eq!(select("a/b", files), "m-MTP-Q8_0.gguf");
        assert_eq!(select("a/b:Q8_0", files), "m-MTP-Q8_0.gguf");
        assert_eq!(select("a/b:mtp-m-Q8_0.gguf", files), "mtp-m-Q8_0.gguf");
        assert_eq!(select("a/b", "mtp-m-Q8_0.gguf mmproj.gguf"), "mtp-m-Q8_0.gguf");
        assert_eq!(select("a/b", "m-imatrix-Q4_K_M.gguf m-imatrix-Q8_0.gguf"), "m-imatrix-Q4_K_M.gguf");
    }
}
