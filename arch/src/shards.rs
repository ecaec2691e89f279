//! Which safetensors files hold a model, from their names and the index. A folder and a repository on the Hub share this rule.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use crate::beside;
use crate::error::Error;
use crate::file::read_json;
use crate::parts::{PartName, is_hidden};

const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

/// The JSON file that says which shard holds each tensor.
#[derive(serde::Deserialize)]
pub struct Index {
    pub(crate) weight_map: BTreeMap<String, String>,
}

impl Index {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let mut index: Self = read_json(path)?;
        for shard in index.weight_map.values_mut() {
            let is_inside = |part: Component| matches!(part, Component::Normal(_) | Component::CurDir);
            if !Path::new(shard).components().all(is_inside) {
                return Err(Error::file(path, format!("the shard `{shard}` is outside the checkpoint's folder")));
            }
            *shard = shard.trim_start_matches("./").to_owned();
        }
        Ok(index)
    }

    pub(crate) fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(String::as_str).collect()
    }
}

/// The files that hold the model, among `names` or named by the `index`. There are none if the names have no safetensors.
/// The error lists those between which nothing decides.
pub fn choose(names: &BTreeSet<&str>, index: Option<&Index>) -> Result<Vec<String>, String> {
    let is_candidate = |name: &&str| name.ends_with(".safetensors") && !name.contains('/') && !is_hidden(name);
    let loose =
        Vec::from_iter(names.iter().copied().filter(is_candidate).filter(|name| *name != beside::ADAPTER_FILES[1]));
    let listed = index.map(Index::shards).unwrap_or_default();
    let of_index = || Vec::from_iter(listed.iter().map(|&name| name.to_owned()));
    // A single file wins over an index left from an earlier save, as it does in transformers.
    if names.contains(SINGLE) && !listed.contains(SINGLE) {
        return Ok(vec![SINGLE.to_owned()]);
    }
    // An index with some of its shards tells of a download that has not ended.
    if listed.iter().any(|shard| names.contains(shard)) {
        return Ok(of_index());
    }
    match (&whole_sets(&loose)[..], &loose[..]) {
        ([only], _) => Ok(only.clone()),
        _ if index.is_some() => Ok(of_index()),
        (_, []) => Ok(Vec::new()),
        (_, [only]) => Ok(vec![(*only).to_owned()]),
        _ => Err(format!("which of these to read is unknown: {}", loose.join(", "))),
    }
}

/// Each set of numbered files that lacks none.
fn whole_sets(names: &[&str]) -> Vec<Vec<String>> {
    let firsts = names.iter().filter_map(|name| PartName::parse(name)).filter(|part| part.number == 1);
    let whole = firsts.filter(|first| first.all().all(|part| names.contains(&part.as_str())));
    // Some sets are numbered from 0, and so have one part more than their names say.
    let with_zeroth = |first: PartName| {
        [first.part(0)].into_iter().filter(|part| names.contains(&part.as_str())).chain(first.all()).collect()
    };
    whole.map(with_zeroth).collect()
}
