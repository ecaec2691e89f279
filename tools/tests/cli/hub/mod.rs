//! Hugging Face ids as weights.

mod choosing;
mod mock;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use mock::{COMMIT, Hub, REPOSITORY, Request, sha256};

use crate::support::{Outcome, Scratch, fixture, hipc_with_only};

const SHARD: &str = "model-00001-of-00003.safetensors";

/// A Hub with a tiny checkpoint, and a user with an empty cache.
struct Setting {
    hub: Hub,
    home: Scratch,
}

impl Setting {
    fn new() -> Self {
        let mut files = BTreeMap::from([("README.md".to_owned(), b"Not needed to run it.".to_vec())]);
        for entry in fs::read_dir(fixture("llama")).unwrap().flatten() {
            files.insert(entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
        }
        Self { hub: Hub::start(files), home: Scratch::with(&[]) }
    }

    fn hipc(&self, variables: &[(&str, &str)], words: &[&str]) -> Outcome {
        let always = [("HF_ENDPOINT", self.hub.endpoint.as_str()), ("HF_HOME", self.home.root())];
        hipc_with_only(&[&always, variables].concat(), words)
    }

    /// Runs the model, which needs all its weights.
    fn load_with(&self, variables: &[(&str, &str)], id: &str) -> Outcome {
        let mut outcome = self.hipc(
            variables,
            &["run", "auto", id, "--tokens", "5,6", "-n", "4", "--temp", "0", "--device", "cpu", "--json"],
        );
        if outcome.code == Some(0) {
            // The rest of the report has times.
            outcome.stdout = outcome.json()["tokens"].to_string();
        }
        outcome
    }

    fn load(&self) -> Outcome {
        self.load_with(&[], REPOSITORY)
    }

    fn in_cache(&self, path: &str) -> PathBuf {
        Path::new(self.home.root()).join("hub/models--someone--tiny").join(path)
    }

    fn in_snapshot(&self, file: &str) -> PathBuf {
        self.in_cache(&format!("snapshots/{COMMIT}/{file}"))
    }

    #[track_caller]
    fn assert_has_whole(&self, file: &str) {
        assert!(fs::read(self.in_snapshot(file)).unwrap() == self.hub.state().files[file], "{file} differs");
    }

    /// Where each request for the first shard's bytes began, since the last call.
    fn starts(&self) -> Vec<Option<usize>> {
        let requests = self.hub.take_requests().into_iter();
        requests.filter(|request| request.path == format!("/large/{SHARD}")).map(|request| request.from).collect()
    }
}

#[test]
fn an_id_is_fetched_once_into_the_layout_of_the_standard_cache() {
    let setting = Setting::new();
    let from_hub = setting.load().json();
    assert_eq!(from_hub, setting.load_with(&[], &fixture("llama")).json());

    for file in ["config.json", "model.safetensors.index.json", SHARD, "model-00003-of-00003.safetensors"] {
        setting.assert_has_whole(file);
    }
    assert!(!setting.in_snapshot("README.md").exists());
    assert_eq!(fs::read_to_string(setting.in_cache("refs/main")).unwrap(), COMMIT);
    let blob = Path::new("../../blobs").join(sha256(&setting.hub.state().files[SHARD]));
    assert_eq!(fs::read_link(setting.in_snapshot(SHARD)).unwrap(), blob);

    setting.hub.take_requests();
    assert_eq!(setting.load().json(), from_hub);
    assert!(setting.hub.take_requests().iter().all(|request| request.path.starts_with("/api/")));
}

#[test]
fn a_gguf_file_in_a_folder_and_with_a_space_in_its_name_is_fetched() {
    let setting = Setting::new();
    let gguf = fs::read(fixture("gguf-llama-q8_0/model.gguf")).unwrap();
    setting.hub.state().files.insert("small/my model-Q8_0.gguf".into(), gguf);
    setting.load_with(&[], "someone/tiny:Q8_0").json();
    setting.assert_has_whole("small/my model-Q8_0.gguf");
    assert!(!setting.in_snapshot(SHARD).exists());
}

#[test]
fn a_cut_download_goes_on_where_it_stopped() {
    let setting = Setting::new();
    let bytes = setting.hub.state().files[SHARD].len();
    let third = bytes.div_ceil(3);
    setting.hub.state().cut_after = Some(third);
    setting.load().json();
    setting.assert_has_whole(SHARD);
    assert_eq!(setting.starts(), [None, Some(third), Some(2 * third)]);
}

#[test]
fn a_later_run_goes_on_from_a_failed_one_whether_or_not_the_server_takes_ranges() {
    for ignores_ranges in [false, true] {
        let setting = Setting::new();
        setting.hub.state().stuck_at = Some(1000);
        setting.load().refuses(&[REPOSITORY, SHARD, "after 1000 of"]);
        assert!(!setting.in_snapshot(SHARD).exists());

        setting.hub.take_requests();
        setting.hub.state().stuck_at = None;
        setting.hub.state().ignores_ranges = ignores_ranges;
        setting.load().json();
        setting.assert_has_whole(SHARD);
        assert_eq!(setting.starts(), [Some(1000)]);
    }
}

#[test]
fn weights_with_a_wrong_digest_are_not_kept() {
    let setting = Setting::new();
    setting.hub.state().corrupts_large_files = true;
    setting.load().refuses(&[SHARD, "SHA-256"]);
    assert!(!setting.in_snapshot(SHARD).exists());

    setting.hub.state().corrupts_large_files = false;
    setting.load().json();
    setting.assert_has_whole(SHARD);
}

#[test]
fn the_token_goes_to_the_hub_and_to_no_other_host() {
    let setting = Setting::new();
    setting.hub.state().token = Some("hf_right".into());
    setting.load().refuses(&[REPOSITORY, "HF_TOKEN", "401"]);

    // As a login saves it.
    setting.home.write("token", "hf_right\n");
    setting.load_with(&[("HF_TOKEN", "hf_wrong")], REPOSITORY).refuses(&["HF_TOKEN"]);
    setting.hub.take_requests();
    setting.load().json();
    let requests = setting.hub.take_requests().into_iter();
    let elsewhere: Vec<Request> = requests.filter(|request| request.host == "localhost").collect();
    assert_eq!(elsewhere.len(), 3);
    assert!(elsewhere.iter().all(|request| request.token.is_none()), "{elsewhere:?}");
}

#[test]
fn the_cache_serves_when_the_hub_does_not() {
    let setting = Setting::new();
    let offline = [("HF_HUB_OFFLINE", "1")];
    setting.load_with(&offline, REPOSITORY).refuses(&["not in the cache", "HF_HUB_OFFLINE"]);
    assert!(setting.hub.take_requests().is_empty());
    setting.hub.state().is_down = true;
    setting.load().refuses(&["not in the cache", "503"]);

    setting.hub.state().is_down = false;
    let fetched = setting.load().json();
    setting.hub.state().is_down = true;
    assert_eq!(setting.load().json(), fetched);
    assert_eq!(setting.load_with(&offline, REPOSITORY).json(), fetched);
}

#[test]
fn an_unknown_id_is_named() {
    Setting::new().load_with(&[], "someone/else").refuses(&["someone/else", "no such model"]);
}

#[test]
fn a_listing_cannot_write_outside_the_cache() {
    let setting = Setting::new();
    setting.hub.state().files.insert("../../../../outside-Q8_0.gguf".into(), vec![1; 10]);
    setting.load_with(&[], "someone/tiny:Q8_0").refuses(&["outside the cache"]);
    assert!(setting.home.names().is_empty());
}

#[test]
fn a_busy_hub_is_asked_again() {
    let setting = Setting::new();
    setting.hub.state().busy_for = 2;
    setting.load().json();
}

#[test]
fn a_spoilt_part_of_an_earlier_run_is_fetched_again() {
    let setting = Setting::new();
    let part = setting.in_cache(&format!("blobs/{}.incomplete", sha256(&setting.hub.state().files[SHARD])));
    fs::create_dir_all(setting.in_cache("blobs")).unwrap();
    fs::write(part, [0; 500]).unwrap();
    setting.load().json();
    setting.assert_has_whole(SHARD);
    assert_eq!(setting.starts(), [Some(500), None]);
}

#[test]
fn a_firewalls_page_is_never_kept_as_a_file() {
    let its_own = fs::read(fixture("llama/model.safetensors.index.json")).unwrap().len();
    for length in [20, its_own, 100_000] {
        let setting = Setting::new();
        setting.hub.state().blocking_page = Some(vec![b'<'; length]);
        setting.load().refuses(&["cannot download model.safetensors.index.json"]);
        setting.hub.state().blocking_page = None;
        setting.load().json();
        setting.assert_has_whole("config.json");
    }
}

#[test]
fn a_cached_file_that_is_not_the_hubs_and_an_adapter_that_is_left_there_are_warned_of() {
    let setting = Setting::new();
    assert_eq!(setting.load().stderr, "");
    let config = fs::read_to_string(setting.in_snapshot("config.json")).unwrap();
    fs::write(setting.in_snapshot("config.json"), config + "\n\n").unwrap();
    setting.hub.state().files.insert("adapter_model.bin".into(), vec![0; 9]);
    setting.load().warns(&["config.json is not as the Hub has it", "adapter_model.bin"]);
}

#[test]
fn the_earlier_version_serves_while_a_later_one_cannot_be_fetched() {
    let setting = Setting::new();
    let earlier = setting.load().json();
    setting.hub.state().later_commit = Some("ffffffffffffffffffffffffffffffffffffffff");
    setting.hub.state().files.get_mut(SHARD).unwrap().push(0);
    setting.hub.state().stuck_at = Some(0);
    let outcome = setting.load();
    assert_eq!(outcome.json(), earlier);
    assert!(outcome.stderr.contains("The earlier version in the cache is used"), "{}", outcome.stderr);
}

#[test]
fn the_scheme_of_the_address_chooses_the_proxy() {
    let setting = Setting::new();
    setting.load().json();
    let proxy = Hub::start(BTreeMap::new());
    let is_asked = |variables: &[(&str, &str)]| {
        _ = setting.load_with(variables, REPOSITORY);
        !proxy.take_requests().is_empty()
    };
    let address = proxy.endpoint.as_str();
    let socks = address.replace("http", "socks5");
    assert!(is_asked(&[("http_proxy", address), ("all_proxy", &socks)]));
    assert!(is_asked(&[("ALL_PROXY", address)]));
    assert!(!is_asked(&[("HTTPS_PROXY", address)]));
    assert!(!is_asked(&[("http_proxy", address), ("no_proxy", "localhost, 127.0.0.0/8")]));
    Setting::new().load_with(&[("all_proxy", &socks)], REPOSITORY).refuses(&["ALL_PROXY", "SOCKS"]);
}

#[test]
fn a_cached_file_does_not_stand_in_for_another_of_its_repository() {
    let setting = Setting::new();
    let gguf = fs::read(fixture("gguf-llama-q8_0/model.gguf")).unwrap();
    setting.hub.state().files = BTreeMap::from([("a-Q8_0.gguf".into(), gguf.clone()), ("a-F16.gguf".into(), gguf)]);
    setting.load_with(&[], "someone/tiny:Q8_0").json();
    setting.load_with(&[("HF_HUB_OFFLINE", "1")], "someone/tiny:F16").refuses(&["not in the cache", "a-Q8_0.gguf"]);
    setting.hub.state().busy_for = 1;
    setting.load_with(&[], "someone/tiny:F16").json();
}

#[test]
fn a_part_that_a_run_with_no_lock_has_abandoned_is_removed() {
    let setting = Setting::new();
    let id = sha256(&setting.hub.state().files[SHARD]);
    fs::create_dir_all(setting.in_cache("blobs")).unwrap();
    let abandoned = setting.in_cache(&format!("blobs/{id}.a.incomplete"));
    let growing = setting.in_cache(&format!("blobs/{id}.b.incomplete"));
    fs::File::create(&abandoned).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    fs::File::create(&growing).unwrap();
    setting.load().json();
    assert!(!abandoned.exists() && growing.exists());
}
