//! Finding programs: by path, by built-in name, or by a checkpoint's model type.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use hipc_ir::diagnostic::closest;
use hipc_ir::limits;
use hipc_ir::syntax::{File, Program, Role};

use crate::checkpoint::Checkpoint;
use crate::error::Error;
use crate::file;

/// What goes before a built-in file's path in messages.
const BUILT_IN: &str = "<built-in>/";

fn built_in(path: &str) -> Option<File> {
    hipc_programs::file(path).map(|text| File { name: format!("{BUILT_IN}{path}"), text: text.to_owned() })
}

fn on_disk(path: &Path) -> Result<File, Error> {
    Ok(File { name: path.display().to_string(), text: file::read_text(path, limits::FILE_BYTES as u64)? })
}

/// A library beside the file that uses it, or beside the `program`, comes before a built-in one of the same name.
fn library(program: &str, user: &str, name: &str) -> Result<File, String> {
    let mut beside = [user, program]
        .into_iter()
        .filter(|_| !user.starts_with(BUILT_IN))
        .map(|file| Path::new(file).with_file_name(name));
    if let Some(path) = beside.find(|path| path.exists()) {
        let path = path.canonicalize().map_err(|error| error.to_string())?;
        return on_disk(&path).map_err(|error| error.to_string());
    }
    built_in(name).ok_or_else(|| {
        let known: Vec<_> = hipc_programs::FILES.iter().map(|file| file.0).filter(|path| path.contains('/')).collect();
        format!("it is not beside this file, nor one of {}", known.join(", "))
    })
}

pub fn parse(name: &str, text: &str) -> Result<Program, Error> {
    let file = File { name: name.to_owned(), text: text.to_owned() };
    Ok(Program::parse(&file, &|user, used| library(name, user, used))?)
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
    parse(&file.name, &file.text)
}

/// The programs in a folder, by name. Libraries may lie among them.
fn in_folder(folder: &Path) -> Result<Vec<(String, File)>, Error> {
    let entries = std::fs::read_dir(folder).map_err(|error| Error::file(folder, error))?;
    let paths = BTreeSet::from_iter(
        entries
            .flatten()
            .map(|entry| entry.path())
            .filter(|path| path.extension().is_some_and(|extension| extension == "ron")),
    );
    let files = paths.iter().map(|path| on_disk(path)).collect::<Result<Vec<_>, _>>()?;
    Ok(files.into_iter().filter(|file| !file.is_library()).map(|file| (file.name.clone(), file)).collect())
}

/// The programs that `auto` may choose, with their names: those in `folders`, and then the built-in ones.
fn candidates(folders: &[PathBuf]) -> Result<Vec<(String, File)>, Error> {
    let mut files = folders.iter().map(|folder| in_folder(folder)).collect::<Result<Vec<_>, _>>()?.concat();
    files.extend(hipc_programs::names().filter_map(|name| Some((name.to_owned(), built_in(&format!("{name}.ron"))?))));
    Ok(files)
}

fn types<'a>(program: &'a Program, checkpoint: &Checkpoint) -> &'a [String] {
    program.containers.get(&checkpoint.kind).map_or(&[], |container| &container.model_types)
}

/// The first program that lists the checkpoint's class or, failing that, its model type.
fn listing(checkpoint: &Checkpoint, files: &[(String, File)], head: bool) -> Result<Option<(String, Program)>, Error> {
    // The outer type decides: a drafter's config wraps that of the family it drafts for.
    let model_type = checkpoint.model_types.first().map(String::as_str);
    for wanted in checkpoint.config["architectures"][0].as_str().into_iter().chain(model_type) {
        // A file that never spells the type need not be read, and so cannot fail.
        for (name, file) in files.iter().filter(|(_, file)| file.text.contains(wanted)) {
            let program = parse(&file.name, &file.text)?;
            if (program.role() == Role::Head) == head
                && types(&program, checkpoint).iter().any(|listed| listed == wanted)
            {
                return Ok(Some((name.clone(), program)));
            }
        }
    }
    Ok(None)
}

/// The program for a checkpoint, with its name.
pub fn choose(checkpoint: &Checkpoint, folders: &[PathBuf]) -> Result<(String, Program), Error> {
    let files = candidates(folders)?;
    listing(checkpoint, &files, false)?.ok_or_else(|| {
        let programs = files.iter().filter_map(|(_, file)| parse(&file.name, &file.text).ok());
        let models = programs.filter(|program| program.role() == Role::Model);
        let known = Vec::from_iter(models.flat_map(|program| types(&program, checkpoint).to_vec())).join(", ");
        let wanted = checkpoint.model_types.first();
        let found = wanted.map_or("no `model_type`".into(), |name| format!("the unknown model type `{name}`"));
        let advice = "`hipc new` starts a program for another, whose path then stands in place of `auto`";
        let cause = format!("it has {found}; the known ones for {} are {known}. {advice}", checkpoint.kind);
        Error::file(&checkpoint.origin, cause)
    })
}

/// The program for the draft head inside a checkpoint, with its name.
pub fn choose_head(checkpoint: &Checkpoint, folders: &[PathBuf]) -> Result<(String, Program), Error> {
    listing(checkpoint, &candidates(folders)?, true)?.ok_or_else(|| {
        let found = checkpoint.model_types.first().map_or("", String::as_str);
        let cause = format!("it has no draft head that a program knows: none lists `{found}` for {}", checkpoint.kind);
        Error::file(checkpoint.path(), cause)
    })
}

/// The manual's reference of the primitives and the step library.
pub fn reference() -> Result<String, Error> {
    let libraries = Vec::from_iter(hipc_programs::FILES.iter().map(|file| file.0).filter(|path| path.contains('/')));
    let all = parse(
        BUILT_IN,
        &format!("Program(version: 1, use: {libraries:?}, steps: [], safetensors: (model_types: []))"),
    )?;
    let about = "`hipc programs --reference` writes this page from the definitions. Every call also takes `in`, `out` and `scope`, \
                 where those apply.\nA `?` marks a parameter that may be left out. [The language](language.md) has the rules.";
    Ok(format!("# Primitives and steps\n\n{about}\n\n{}", hipc_ir::syntax::reference(&all, BUILT_IN)))
}
