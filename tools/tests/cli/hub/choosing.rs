//! How much of a repository is fetched, and of which revision.

use std::fs;

use super::mock::{COMMIT, REPOSITORY};
use super::{SHARD, Setting};
use crate::support::{fixture, hipc};
use crate::write::{Tensor, gguf};

const INDEX: &str = "model.safetensors.index.json";

/// A GGUF file whose header is longer than a first request, and whose weights are far longer.
fn unknown_gguf() -> Vec<u8> {
    let keys = serde_json::json!({"general.architecture": "unheard", "general.description": "x".repeat(100_000)});
    gguf(&keys, &[Tensor::zeros("w", "F32", &[1 << 20])])
}

#[test]
fn check_and_tape_read_only_headers_and_keep_nothing() {
    let setting = Setting::new();
    setting.hub.state().files.insert("m-Q8_0.gguf".into(), fs::read(fixture("gguf-llama-q8_0/model.gguf")).unwrap());
    for (id, local) in [(REPOSITORY, fixture("llama")), ("someone/tiny:Q8_0", fixture("gguf-llama-q8_0"))] {
        for flags in [["check", "auto", "--json"], ["tape", "auto", "--hash"]] {
            let from_hub = setting.hipc(&[], &[&flags[..], &[id]].concat());
            assert_eq!(from_hub.text(), hipc(&[&flags[..], &[local.as_str()]].concat()).text());
        }
    }
    let requests = setting.hub.take_requests();
    let large = Vec::from_iter(requests.iter().filter(|request| request.path.starts_with("/large/")));
    assert!(large.iter().all(|request| request.sent <= 64 << 10), "{large:?}");
    assert!(setting.home.names().is_empty());
}

#[test]
fn an_unknown_architecture_is_refused_before_its_weights_come() {
    let setting = Setting::new();
    let config = String::from_utf8(setting.hub.state().files["config.json"].clone()).unwrap();
    setting.hub.state().files.insert("config.json".into(), config.replace("lama", "ynx").into());
    setting.hub.state().files.insert("m-Q8_0.gguf".into(), unknown_gguf());
    setting.hipc(&[], &["run", "auto", REPOSITORY, "--tokens", "1"]).refuses(&["unknown model type `lynx`"]);
    setting.hipc(&[], &["pull", "someone/tiny:Q8_0"]).refuses(&["unknown model type `unheard`", "--force"]);
    let requests = setting.hub.take_requests();
    assert!(requests.iter().map(|request| request.sent).sum::<usize>() < 400_000, "{requests:?}");

    _ = setting.hipc(&[], &["pull", "someone/tiny:Q8_0", "--force"]).text();
    setting.assert_has_whole("m-Q8_0.gguf");
}

#[test]
fn the_shards_are_those_that_the_index_names_unless_it_is_stale() {
    let setting = Setting::new();
    let mut state = setting.hub.state();
    let index = String::from_utf8(state.files[INDEX].clone()).unwrap();
    let shard = state.files.remove(SHARD).unwrap();
    state.files.insert("model-other.safetensors".into(), vec![0; 9]);
    state.files.insert(INDEX.into(), index.replace(SHARD, "layers-0.safetensors").into());
    drop(state);
    setting.load().refuses(&["layers-0.safetensors, which the repository lacks"]);
    setting.hub.state().files.insert("layers-0.safetensors".into(), shard);
    setting.load().json();
    assert!(!setting.in_snapshot("model-other.safetensors").exists());

    let setting = Setting::new();
    setting.hub.state().files.insert(INDEX.into(), index.replace("-of-00003", "-of-00007").into());
    setting.load().warns(&["stale"]);
    setting.load_with(&[("HF_HUB_OFFLINE", "1")], REPOSITORY).json();
}

#[test]
fn a_revision_or_an_address_names_a_snapshot_of_its_own() {
    let setting = Setting::new();
    setting.load_with(&[], "https://huggingface.co/someone/tiny/tree/refs%2Fpr%2F1").json();
    assert_eq!(fs::read_to_string(setting.in_cache("refs/refs/pr/1")).unwrap(), COMMIT);
    let offline = [("HF_HUB_OFFLINE", "1")];
    setting.load_with(&offline, "someone/tiny@refs/pr/1").json();
    setting.load_with(&offline, &format!("someone/tiny@{COMMIT}")).json();
    setting.load_with(&offline, REPOSITORY).refuses(&["not in the cache"]);
}

#[test]
fn a_typo_a_gate_and_no_network_are_told_apart() {
    let setting = Setting::new();
    setting.load_with(&[], "someone/tinny").refuses(&["someone/tinny", "check its spelling"]);
    setting.load_with(&[], "someone/tiny@v9").refuses(&["no branch, tag or commit"]);
    setting.hub.state().is_gated = true;
    setting.load().refuses(&["it is gated", "HF_TOKEN"]);
    setting.hub.state().is_down = true;
    setting.load().refuses(&["the Hub cannot be reached"]);
}

#[test]
fn an_adapter_comes_from_the_hub_too() {
    let setting = Setting::new();
    let folder = fixture("adapters/llama-all-linear");
    let file = |name: &str| (name.to_owned(), fs::read(format!("{folder}/{name}")).unwrap());
    setting.hub.state().files = ["adapter_config.json", "adapter_model.safetensors"].map(file).into();
    let tape = ["tape", "auto", &fixture("llama"), "--hash", "--lora"];
    let from_hub = setting.hipc(&[], &[&tape[..], &["someone/tiny:0.5"]].concat()).text();
    assert_eq!(from_hub, hipc(&[&tape[..], &[&format!("{folder}:0.5")]].concat()).text());
    setting.load().refuses(&["this is an adapter"]);
}

#[test]
fn what_is_pulled_is_listed_until_it_is_removed() {
    let setting = Setting::new();
    let gguf = fs::read(fixture("gguf-llama-q8_0/model.gguf")).unwrap();
    // Two names for the same contents share a blob.
    setting.hub.state().files.extend([("m-Q8_0.gguf".into(), gguf.clone()), ("m-F16.gguf".into(), gguf.clone())]);
    let listed = || {
        let report = setting.hipc(&[], &["list", "--json"]).json();
        Vec::from_iter(
            report["models"].as_array().unwrap().iter().map(|model| model["id"].as_str().unwrap().to_owned()),
        )
    };
    assert!(listed().is_empty());
    for id in [REPOSITORY, "someone/tiny:Q8_0", "someone/tiny:F16"] {
        setting.hipc(&[], &["pull", id]).prints(&[COMMIT]);
    }
    assert_eq!(listed(), [REPOSITORY, "someone/tiny:m-F16.gguf", "someone/tiny:m-Q8_0.gguf"]);

    let blobs = || fs::read_dir(setting.in_cache("blobs")).unwrap().count();
    let before = blobs();
    setting.hipc(&[], &["rm", "someone/tiny:Q4_0"]).refuses(&["not in the cache"]);
    setting.hipc(&[], &["rm", "someone/tiny:F16"]).prints(&["removed someone/tiny:m-F16.gguf"]);
    setting.assert_has_whole("m-Q8_0.gguf");
    setting.hipc(&[], &["rm", "someone/tiny:Q8_0"]).prints(&["removed"]);
    assert_eq!((listed(), blobs()), (vec![REPOSITORY.to_owned()], before - 1));

    fs::remove_file(setting.in_snapshot(SHARD)).unwrap();
    setting.hipc(&[], &["list"]).prints(&["someone/tiny", "incomplete"]);
    setting.hipc(&[], &["rm", REPOSITORY]).prints(&["removed"]);
    assert!(listed().is_empty() && !setting.in_cache("").exists());
    setting.hipc(&[], &["rm", REPOSITORY]).refuses(&["not in the cache"]);
}

#[test]
fn rm_takes_no_more_than_it_is_told_to() {
    let setting = Setting::new();
    let succeeds = |words: &[&str]| setting.hipc(&[], words).text();
    succeeds(&["pull", REPOSITORY]);
    succeeds(&["pull", "someone/tiny@refs/pr/1"]);
    succeeds(&["rm", "someone/tiny@refs/pr/1"]);
    assert_eq!(setting.hipc(&[], &["rm", "https://huggingface.co/someone/tiny/blob/main/README.md"]).code, Some(2));
    setting.load_with(&[("HF_HUB_OFFLINE", "1")], REPOSITORY).json();
    succeeds(&["rm", "someone/tiny@main"]);
    assert!(!setting.in_cache("").exists());

    // One model under two commits, beside the start of another.
    setting.hub.state().files.insert("m-Q8_0.gguf".into(), fs::read(fixture("gguf-llama-q8_0/model.gguf")).unwrap());
    succeeds(&["pull", "someone/tiny:Q8_0"]);
    setting.hub.state().later_commit = Some("ffffffffffffffffffffffffffffffffffffffff");
    succeeds(&["pull", "someone/tiny:Q8_0"]);
    fs::write(setting.in_cache("blobs/other.incomplete"), "half").unwrap();
    succeeds(&["rm", "someone/tiny:Q8_0"]);
    let left = Vec::from_iter(fs::read_dir(setting.in_cache("blobs")).unwrap().map(|entry| entry.unwrap().file_name()));
    assert_eq!(left, ["other.incomplete"]);
}

#[test]
fn lora_fetches_no_model() {
    let setting = Setting::new();
    setting.hipc(&[], &["check", "auto", &fixture("llama"), "--lora", REPOSITORY]).refuses(&["it has no adapter"]);
    assert!(setting.starts().is_empty());
}
