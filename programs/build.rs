//! Lists the `.ron` files, so that adding a program takes no Rust.

use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let root = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
    let mut names = Vec::new();
    for folder in ["", "steps/"] {
        for entry in fs::read_dir(root.join(folder))? {
            names.push(format!("{folder}{}", entry?.file_name().to_string_lossy()));
        }
    }
    names.sort();
    let mut list = String::from("&[");
    for name in names.iter().filter(|name| name.ends_with(".ron")) {
        writeln!(list, "({name:?}, include_str!({:?})),", root.join(name))?;
    }
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("files.rs"), list + "]")?;
    println!("cargo::rerun-if-changed=.");
    Ok(())
}
