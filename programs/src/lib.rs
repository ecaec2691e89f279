//! The built-in programs and the step library, embedded.

/// Each file's path and text. Libraries lie under `steps/`, and programs in the other folders.
pub const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/files.rs"));

const LIBRARY_FOLDER: &str = "steps";

/// The text of a file. A program's folder may be left out of its path.
pub fn file(path: &str) -> Option<&'static str> {
    let path = path.strip_suffix(".ron").and_then(path_of).unwrap_or(path);
    FILES.iter().find(|file| file.0 == path).map(|file| file.1)
}

/// The name of the program at a path: that of its file, without `.ron`.
fn name_of(path: &str) -> Option<&str> {
    let (folder, file) = path.split_once('/')?;
    file.strip_suffix(".ron").filter(|_| folder != LIBRARY_FOLDER)
}

/// The programs' names, folder by folder.
pub fn names() -> impl Iterator<Item = &'static str> {
    FILES.iter().filter_map(|file| name_of(file.0))
}

/// The path of the program that has this name.
pub fn path_of(name: &str) -> Option<&'static str> {
    FILES.iter().map(|file| file.0).find(|path| name_of(path) == Some(name))
}

/// The libraries' paths.
pub fn libraries() -> impl Iterator<Item = &'static str> {
    FILES.iter().map(|file| file.0).filter(|path| path.split('/').next() == Some(LIBRARY_FOLDER))
}
