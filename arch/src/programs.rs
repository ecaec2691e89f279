//! Finding programs: by path, by built-in name, or by a checkpoint's model type.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use hipc_ir::diagnostic::closest;
use hipc_ir::limits;
use hipc_ir::syntax::{ContainerKind, File, Outline, Program, Role, Wanted, is_library};

use crate::checkpoint::Checkpoint;
use crate::error::Error;
use crate::{file, known};

/// What goes before a built-in file's path in messages.
const BUILT_IN: &str = "<built-in>/";

/// The programs that generate tokens from a checkpoint of their own.
const DECODERS: &[Role] = &[Role::Model, Role::Drafter];

/// A program that `auto` may choose, not yet parsed.
struct Candidate {
    /// A built-in program's name, or the path of any other.
    name: String,
    file: File,
}

fn built_in(path: &str) -> Option<File> {
    hipc_programs::file(path).map(|text| File {
        name: format!("{BUILT_IN}{path}"),
        text: text.to_owned(),
        is_built_in: true,
    })
}

fn built_in_program(name: &str) -> Option<File> {
    built_in(hipc_programs::path_of(name)?)
}

fn on_disk(path: &Path) -> Result<File, Error> {
    let text = file::read_text(path, limits::FILE_BYTES as u64)?;
    Ok(File { name: path.display().to_string(), text, is_built_in: false })
}

/// A file beside `user` or beside the `program`, other than `user` itself. A built-in file has no such neighbours.
fn neighbour(program: &str, user: &str, name: &str) -> Result<Option<File>, String> {
    if user.starts_with(BUILT_IN) {
        return Ok(None);
    }
    let own = Path::new(user).canonicalize().ok();
    for beside in [user, program] {
        let path = Path::new(beside).with_file_name(name);
        if hipc_files::is_present(&path) {
            let path = path.canonicalize().map_err(|error| error.to_string())?;
            if own.as_ref() != Some(&path) || built_in(name).is_none() {
                return on_disk(&path).map(Some).map_err(|error| error.to_string());
            }
        }
    }
    Ok(None)
}

/// Finds what the file `user` asks for. One of its neighbours comes before a built-in file of the same name.
fn find_for(program: &str, user: &str, wanted: Wanted) -> Result<File, String> {
    let path = match wanted {
        Wanted::Parent(name) if !name.ends_with(".ron") => format!("{name}.ron"),
        Wanted::Parent(path) | Wanted::Library(path) => path.to_owned(),
    };
    neighbour(program, user, &path)?.or_else(|| built_in(&path)).ok_or_else(|| match wanted {
        Wanted::Parent(name) => format!("it is not beside this file, nor a built-in program{}", hint(name)),
        Wanted::Library(_) => {
            format!("it is not beside this file, nor one of {}", Vec::from_iter(hipc_programs::libraries()).join(", "))
        }
    })
}

/// The end of a message about a name that no built-in program has.
fn hint(name: &str) -> String {
    match closest(name, hipc_programs::names()) {
        Some(near) => format!("; did you mean `{near}`?"),
        None => String::new(),
    }
}

/// Parses a program's text. `name` stands for it in messages, and is the path beside which its libraries are sought.
pub fn parse(name: &str, text: &str) -> Result<Program, Error> {
    let file = File { name: name.to_owned(), text: text.to_owned(), is_built_in: name.starts_with(BUILT_IN) };
    Ok(Program::parse(&file, &|user, wanted| find_for(name, user, wanted))?)
}

/// Loads a built-in program by name, or else a file.
pub fn load(name: &str) -> Result<Program, Error> {
    let file = find(name)?;
    parse(&file.name, &file.text)
}

/// The first that `name` can mean: a built-in program's name, a path on disk, or the path of a built-in file.
fn find(name: &str) -> Result<File, Error> {
    if let Some(file) = built_in_program(name) {
        return Ok(file);
    }
    let path = Path::new(name);
    if hipc_files::is_present(path) {
        return on_disk(path);
    }
    if let Some(file) = built_in(name) {
        return Ok(file);
    }
    if path.extension().is_some() {
        // It was meant as a file, so the message should say why that cannot be read.
        return on_disk(path);
    }
    let known = Vec::from_iter(hipc_programs::names()).join(", ");
    Err(Error::file(path, format!("this is no file, and no built-in program{}\nnote: those are {known}", hint(name))))
}

/// The programs in a folder, in the order of their names. Libraries may lie among them, and are left out.
fn in_folder(folder: &Path) -> Result<Vec<Candidate>, Error> {
    let entries = std::fs::read_dir(folder).map_err(|error| Error::file(folder, error))?;
    let paths: BTreeSet<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    let mut programs = Vec::new();
    for path in paths {
        if path.extension().is_none_or(|extension| extension != "ron") {
            continue;
        }
        let file = on_disk(&path)?;
        if !is_library(&file) {
            programs.push(Candidate { name: file.name.clone(), file });
        }
    }
    Ok(programs)
}

/// The programs that `auto` may choose: those in `folders`, and then the built-in ones.
fn candidates(folders: &[PathBuf]) -> Result<Vec<Candidate>, Error> {
    let mut all = Vec::new();
    for folder in folders {
        all.extend(in_folder(folder)?);
    }
    for name in hipc_programs::names() {
        if let Some(file) = built_in_program(name) {
            all.push(Candidate { name: name.to_owned(), file });
        }
    }
    Ok(all)
}

/// Whether a program lists a model type for a kind of file.
pub(crate) fn lists(program: &Program, kind: ContainerKind, model_type: &str) -> bool {
    program
        .containers
        .get(&kind)
        .is_some_and(|container| container.model_types.iter().any(|listed| listed == model_type))
}

/// The first program that lists the checkpoint's class or, failing that, its model type. Only those with one of the
/// `roles` count.
fn listing(
    checkpoint: &Checkpoint,
    candidates: &[Candidate],
    roles: &[Role],
) -> Result<Option<(String, Program)>, Error> {
    let class = checkpoint.config["architectures"][0].as_str();
    // The outer type decides, since a drafter's config wraps that of the family it drafts for. Only a wrapper that takes
    // any decoder leaves it to the inner one.
    let outer = checkpoint.model_types.first().map(String::as_str);
    let is_wrapper = outer.is_some_and(known::wraps_any_decoder);
    let inner = if is_wrapper { checkpoint.model_types.get(1).map(String::as_str) } else { None };
    for wanted in [class, outer, inner].into_iter().flatten() {
        if let Some(found) = first_to_list(wanted, checkpoint.kind, candidates, roles)? {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

/// The same for one class or model type.
fn first_to_list(
    wanted: &str,
    kind: ContainerKind,
    candidates: &[Candidate],
    roles: &[Role],
) -> Result<Option<(String, Program)>, Error> {
    for Candidate { name, file } in candidates {
        // A file that never spells the type need not be parsed, and so cannot fail. Nor need a built-in one that spells
        // it only as its parent's name.
        let lacks_it = |outline: Outline| !outline.model_types.iter().any(|listed| listed == wanted);
        let is_for_others = || file.is_built_in && Outline::of(file, kind).is_some_and(lacks_it);
        if !file.text.contains(wanted) || is_for_others() {
            continue;
        }
        let program = parse(&file.name, &file.text)?;
        if roles.contains(&program.role()) && lists(&program, kind, wanted) {
            return Ok(Some((name.clone(), program)));
        }
    }
    Ok(None)
}

/// The program that `auto` would choose for a GGUF file of this architecture.
pub(crate) fn for_architecture(architecture: &str, folders: &[PathBuf]) -> Result<Option<Program>, Error> {
    let found = first_to_list(architecture, ContainerKind::Gguf, &candidates(folders)?, DECODERS)?;
    Ok(found.map(|(_, program)| program))
}

/// The program for a checkpoint, with its name. It is an encoder only if no decoder lists the checkpoint.
pub fn choose(checkpoint: &Checkpoint, folders: &[PathBuf]) -> Result<(String, Program), Error> {
    choose_in_turn(checkpoint, folders, [DECODERS, &[Role::Encoder]])
}

/// The same, with encoders first.
pub fn choose_encoder(checkpoint: &Checkpoint, folders: &[PathBuf]) -> Result<(String, Program), Error> {
    choose_in_turn(checkpoint, folders, [&[Role::Encoder], DECODERS])
}

fn choose_in_turn(
    checkpoint: &Checkpoint,
    folders: &[PathBuf],
    turns: [&[Role]; 2],
) -> Result<(String, Program), Error> {
    let candidates = candidates(folders)?;
    for roles in turns {
        if let Some(found) = listing(checkpoint, &candidates, roles)? {
            return Ok(found);
        }
    }
    Err(unknown_type(checkpoint, &candidates))
}

/// The program for the checkpoint of a tower, with its name.
pub fn choose_tower(checkpoint: &Checkpoint, folders: &[PathBuf]) -> Result<(String, Program), Error> {
    listing(checkpoint, &candidates(folders)?, &[Role::Tower])?.ok_or_else(|| {
        let found = checkpoint.model_types.first().map_or("", String::as_str);
        Error::file(&checkpoint.origin, format!("no program for a tower lists `{found}` for {}", checkpoint.kind))
    })
}

/// The refusal of a checkpoint that no program lists. It says what hipc lacks for that type, or else which types it knows.
fn unknown_type(checkpoint: &Checkpoint, candidates: &[Candidate]) -> Error {
    let unsupported = hipc_programs::file("unsupported.json").expect("it is built in");
    let lacks: BTreeMap<String, String> = serde_json::from_str(unsupported).expect("it maps types to sentences");
    let found = match checkpoint.model_types.first() {
        Some(name) if lacks.contains_key(name) => {
            let cause = format!("hipc cannot run the model type `{name}`. What it lacks: {}", lacks[name]);
            return Error::file(&checkpoint.origin, cause);
        }
        Some(name) => format!("the unknown model type `{name}`"),
        None => "no `model_type`".to_owned(),
    };
    let outlines = candidates.iter().filter_map(|candidate| Outline::of(&candidate.file, checkpoint.kind));
    let known =
        BTreeSet::from_iter(outlines.filter(|outline| !outline.serves_another).flat_map(|outline| outline.model_types));
    let known = Vec::from_iter(known).join(", ");
    let advice = "`hipc new` starts a program for another, whose path then stands in place of `auto`";
    let cause = format!("it has {found}. {advice}\nnote: the known types for {} are {known}", checkpoint.kind);
    Error::file(&checkpoint.origin, cause)
}

/// The program for the draft head inside a checkpoint, with its name.
pub fn choose_head(checkpoint: &Checkpoint, folders: &[PathBuf]) -> Result<(String, Program), Error> {
    let candidates = candidates(folders)?;
    listing(checkpoint, &candidates, &[Role::Head])?.ok_or_else(|| {
        let found = checkpoint.model_types.first().map_or("", String::as_str);
        let cause = format!("it has no draft head that a program knows: none lists `{found}` for {}", checkpoint.kind);
        Error::file(checkpoint.path(), cause)
    })
}

/// The manual's reference of the primitives and the step library.
pub fn reference() -> Result<String, Error> {
    let libraries = Vec::from_iter(hipc_programs::libraries());
    let uses_all = format!("Program(version: 1, use: {libraries:?}, steps: [], safetensors: (model_types: []))");
    let all = parse(BUILT_IN, &uses_all)?;
    let about = "`hipc programs --reference` writes this page from the definitions. Every call also takes `in`, `out` and `scope`, \
                 where those apply.\nA `?` marks a parameter that may be left out. [The language](language.md) has the rules.";
    Ok(format!("# Primitives and steps\n\n{about}\n\n{}", hipc_ir::syntax::reference(&all, BUILT_IN)))
}
