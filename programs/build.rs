//! Lists the `.ron` and `.json` files, so that adding a program takes no Rust.

use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

/// The folders that hold no programs or libraries.
const OTHERS: [&str; 2] = ["cases", "src"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let root = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
    let mut paths = Vec::new();
    for entry in fs::read_dir(&root)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if !entry.path().is_dir() {
            paths.push(name);
        } else if !OTHERS.contains(&name.as_str()) {
            for file in fs::read_dir(entry.path())? {
                paths.push(format!("{name}/{}", file?.file_name().to_string_lossy()));
            }
        }
    }
    paths.sort();
    let mut list = String::from("&[");
    for path in paths.iter().filter(|path| path.ends_with(".ron") || path.ends_with(".json")) {
        writeln!(list, "({path:?}, include_str!({:?})),", root.join(path))?;
    }
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("files.rs"), list + "]")?;
    println!("cargo::rerun-if-changed=.");
    Ok(())
}
