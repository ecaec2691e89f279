//! Sharded safetensors: what cannot be read is told apart from what is not there.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::common::{EXPERTS, bind, config, refused, values};
use crate::write::{Tensor, folder, safetensors};

const GATE: (&str, &str) = ("experts.gate.weight", "a.safetensors");
const UP: (&str, &str) = ("experts.up.weight", "b.safetensors");

/// Gate in one shard and up in another, with an index that says what it is told to.
fn sharded(index: &[(&str, &str)]) -> TempDir {
    let map: Map<String, Value> = index.iter().map(|&(tensor, shard)| (tensor.to_owned(), json!(shard))).collect();
    let shard = |name: &str, value: f32| safetensors(&[Tensor::floats(name, &[3, 1, 2], &[value; 6])]);
    folder(&[
        ("config.json", config(1, 2, json!({})).to_string().into_bytes()),
        ("model.safetensors.index.json", json!({"weight_map": map}).to_string().into_bytes()),
        (GATE.1, shard(GATE.0, 1.0)),
        (UP.1, shard(UP.0, 2.0)),
    ])
}

/// `replace` gets the path and bytes of up's shard, which has been removed.
#[track_caller]
fn not_checked(cause: &str, replace: impl FnOnce(&Path, &[u8]) -> std::io::Result<()>) {
    let folder = sharded(&[GATE, UP]);
    let path = folder.path().join(UP.1);
    let bytes = fs::read(&path).unwrap();
    fs::remove_file(&path).unwrap();
    replace(&path, &bytes).unwrap();
    let message = refused(bind(EXPERTS, folder.path()), &[&format!("b.safetensors: {cause}"), "1 not checked"]);
    assert!(!message.contains("missing") && !message.contains("unexpected"), "{message}");
}

#[test]
fn the_folder_or_any_shard_opens_the_whole() {
    let folder = sharded(&[GATE, UP]);
    for path in [folder.path().to_owned(), folder.path().join(UP.1)] {
        let model = bind(EXPERTS, &path).unwrap();
        assert_eq!([values(&model, "experts.gate"), values(&model, "experts.up")], [[1.0; 6], [2.0; 6]]);
    }
}

#[test]
fn tensors_of_a_shard_that_cannot_be_read_are_not_checked() {
    not_checked("absent;", |_, _| Ok(()));
    not_checked("not a regular file", |path, _| fs::create_dir(path));
    not_checked("cut short: it has", |path, bytes| fs::write(path, &bytes[..bytes.len() - 1]));
    not_checked("cut short inside its header", |path, bytes| fs::write(path, &bytes[..20]));
    not_checked("cut short inside its header", |path, _| fs::write(path, ""));
    not_checked("this is a Git LFS pointer", |path, _| fs::write(path, "version https://git-lfs.github.com/spec/v1"));
}

/// A loop is unreadable to root as well, which a file without permissions is not.
#[cfg(unix)]
#[test]
fn a_dangling_link_is_absent_and_a_loop_is_unreadable() {
    not_checked("absent: its link leads nowhere", |path, _| std::os::unix::fs::symlink("nowhere", path));
    not_checked("unreadable", |path, _| std::os::unix::fs::symlink(path, path));
}

#[test]
fn a_tensor_that_the_index_omits_is_missing_whichever_shards_are_absent() {
    for absent in [vec![], vec![GATE.1], vec![UP.1], vec![GATE.1, UP.1]] {
        let folder = sharded(&[GATE]);
        for shard in absent {
            fs::remove_file(folder.path().join(shard)).unwrap();
        }
        let message = refused(bind(EXPERTS, folder.path()), &["`experts.up.weight` is missing"]);
        assert!(!message.contains("`experts.gate.weight` is missing"), "{message}");
    }
}

#[test]
fn the_headers_count_where_the_index_disagrees() {
    for index in [vec![(GATE.0, UP.1), (UP.0, GATE.1)], vec![GATE, UP, ("ghost", UP.1)], vec![GATE, ("ghost", UP.1)]] {
        let model = bind(EXPERTS, sharded(&index).path()).unwrap();
        assert_eq!([values(&model, "experts.gate"), values(&model, "experts.up")], [[1.0; 6], [2.0; 6]]);
    }
}

#[test]
fn of_two_tensors_of_one_name_the_index_says_which() {
    let folder = sharded(&[GATE, UP]);
    let both = [GATE.0, UP.0].map(|name| Tensor::floats(name, &[3, 1, 2], &[1.0; 6]));
    fs::write(folder.path().join(GATE.1), safetensors(&both)).unwrap();
    assert_eq!(values(&bind(EXPERTS, folder.path()).unwrap(), "experts.up"), [2.0; 6]);
}

#[test]
fn a_shard_cannot_lie_outside_the_folder() {
    let folder = sharded(&[GATE, (UP.0, "../b.safetensors")]);
    refused(bind(EXPERTS, folder.path()), &["`../b.safetensors` is outside the checkpoint's folder"]);
}
