//! Finding programs: by path, by built-in name, or by a checkpoint's model type.

use std::path::Path;

use hipc_ir::diagnostic::closest;
use hipc_ir::limits;
use hipc_ir::syntax::{File, Program};

use crate::{Checkpoint, Error, file};

/// What goes before a built-in file's path in messages.
const BUILT_IN: &str = "<built-in>/";

fn built_in(path: &str) -> Option<File> {
    hipc_programs::file(path).map(|text| File { name: format!("{BUILT_IN}{path}"), text: text.to_owned() })
}

fn on_disk(path: &Path) -> Result<File, Error> {
    Ok(File { name: path.display().to_string(), text: file::read_text(path, limits::FILE_BYTES as u64)? })
}

/// A library beside the file that uses it comes before a built-in one of the same name.
fn library(user: &str, name: &str) -> Result<File, String> {
    let beside = Path::new(user).with_file_name(name);
    if !user.starts_with(BUILT_IN) && beside.exists() {
        let path = beside.canonicalize().map_err(|error| error.to_string())?;
        return on_disk(&path).map_err(|error| error.to_string());
    }
    built_in(name).ok_or_else(|| {
        let known: Vec<_> = hipc_programs::FILES.iter().map(|file| file.0).filter(|path| path.contains('/')).collect();
        format!("it is not beside this file, nor one of {}", known.join(", "))
    })
}

pub fn parse(name: &str, text: &str) -> Result<Program, Error> {
    Ok(Program::parse(&File { name: name.to_owned(), text: text.to_owned() }, &library)?)
}

/// Loads a built-in program by name, or else a file.
pub fn load(name: &str) -> Result<Program, Error> {
    let path = Path::new(name);
    let found = built_in(&format!("{name}.ron")).or_else(|| built_in(name).filter(|_| !path.exists()));
    let file = match found {
        Some(file) => file,
        None if path.exists() || path.extension().is_some() => on_disk(path)?,
        None => {
            let hint =
                closest(name, hipc_programs::names()).map_or(String::new(), |near| format!("; did you mean `{near}`?"));
            let known = Vec::from_iter(hipc_programs::names()).join(", ");
            return Err(Error::file(path, format!("this is no file, and no built-in program ({known}){hint}")));
        }
    };
    Ok(Program::parse(&file, &library)?)
}

/// The built-in program that lists the checkpoint's model type, with its name.
pub fn choose(checkpoint: &Checkpoint) -> Result<(&'static str, Program), Error> {
    let mut known = Vec::new();
    for name in hipc_programs::names() {
        let program = load(name)?;
        let types =
            program.containers.get(&checkpoint.kind).map(|container| container.model_types.clone()).unwrap_or_default();
        // The outer type decides: a drafter's config wraps that of the family it drafts for.
        if checkpoint.model_types.first().is_some_and(|found| types.contains(found)) {
            return Ok((name, program));
        }
        known.extend(types);
    }
    let found = checkpoint
        .model_types
        .first()
        .map_or("no `model_type`".into(), |name| format!("the unknown model type `{name}`"));
    let known = format!("the known ones for {} are {}", checkpoint.kind, known.join(", "));
    Err(Error::file(
        &checkpoint.origin,
        format!("it has {found}; {known}. To run another, give the path of a program in place of `auto`"),
    ))
}
