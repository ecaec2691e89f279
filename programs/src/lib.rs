//! The built-in programs and the step library, embedded.

/// Each file's path and text. Programs stand at the top, and libraries under `steps/`.
pub const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/files.rs"));

pub fn file(path: &str) -> Option<&'static str> {
    FILES.iter().find(|file| file.0 == path).map(|file| file.1)
}

/// The programs' names, without `.ron`.
pub fn names() -> impl Iterator<Item = &'static str> {
    FILES.iter().filter(|file| !file.0.contains('/')).filter_map(|file| file.0.strip_suffix(".ron"))
}
