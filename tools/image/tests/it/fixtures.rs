//! Reads the files that `make_fixtures.py` wrote.

use std::fs;
use std::path::{Path, PathBuf};

use hipc_image::{Bitmap, Size};

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// The names in a folder of fixtures, in order.
pub fn names(folder: &str) -> Vec<String> {
    let entries = fs::read_dir(path(folder)).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    assert!(!names.is_empty());
    names.sort();
    names
}

/// An image file to decode.
pub fn file(name: &str) -> Vec<u8> {
    fs::read(path("files").join(name)).unwrap()
}

/// The pixels of a binary PPM file, whose header has three lines.
pub fn ppm(name: &str) -> Bitmap {
    let file = fs::read(path(name)).unwrap();
    let parts: Vec<_> = file.splitn(4, |&byte| byte == b'\n').collect();
    let sides: Vec<usize> = str::from_utf8(parts[1]).unwrap().split(' ').map(|side| side.parse().unwrap()).collect();
    Bitmap { size: Size { height: sides[1], width: sides[0] }, rgb: parts[3].to_vec() }
}
