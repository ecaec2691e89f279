//! `hipc pull`, `hipc list` and `hipc rm`: the models in the standard Hugging Face cache.

use std::path::PathBuf;

use anyhow::{Context, Result};
use hipc_arch::Adapter;
use hipc_dispatch::size;
use hipc_runtime::hub::{self, Id, Removed};
use hipc_runtime::{Loader, Need};
use serde_json::json;

use crate::output::{load_progress, print, print_json};

/// The arguments of `hipc pull`.
#[derive(clap::Args)]
pub struct PullArgs {
    /// `owner/name`, with `@revision` or `:Q4_K_M` if need be, or the address of its page
    #[arg(value_parser = id)]
    model: Id,
    /// A folder of programs that may know the architecture; may be repeated
    #[arg(long, value_name = "DIR")]
    programs: Vec<PathBuf>,
    /// Download it even if no program knows its architecture
    #[arg(long)]
    force: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The arguments of `hipc list`.
#[derive(clap::Args)]
pub struct ListArgs {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The arguments of `hipc rm`.
#[derive(clap::Args)]
pub struct RemoveArgs {
    /// `owner/name` for all of a repository, with `@revision` or `:Q4_K_M` for only that
    #[arg(required = true, value_parser = listed_id)]
    models: Vec<Id>,
}

fn id(text: &str) -> Result<Id, &'static str> {
    Id::parse(text).ok_or("expected a Hugging Face id, such as `owner/name`")
}

/// An address may be that of one file, which must not stand for all of its repository here.
fn listed_id(text: &str) -> Result<Id, &'static str> {
    let parsed = id(text)?;
    if parsed.to_string() == text { Ok(parsed) } else { Err("expected an id as `hipc list` prints it") }
}

pub fn pull(args: &PullArgs) -> Result<()> {
    let loader =
        Loader { program_folders: args.programs.clone(), progress: Some(load_progress()), ..Loader::default() };
    let vet = |path: &_| match Adapter::open(path) {
        Ok(_) => Ok(()),
        Err(_) => loader.vet(path, None).context("nothing was downloaded (--force takes it anyway)"),
    };
    let need = if args.force { Need::ANYTHING } else { Need::Weights { vet: &vet, with_tower: true } };
    let located = loader.fetch(&args.model, need).with_context(|| args.model.to_string())?;
    if args.json {
        return print_json(&json!({"id": args.model.to_string(), "path": located.path}));
    }
    Ok(print(format!("{}\n", located.path.display()))?)
}

pub fn list(args: &ListArgs) -> Result<()> {
    let models = hub::list();
    if args.json {
        return print_json(&json!({"cache": hub::cache_folder(), "models": models}));
    }
    if models.is_empty() {
        let folder = hub::cache_folder();
        eprintln!("{} has no models. `hipc pull owner/name` downloads one", folder.display());
    }
    let width = models.iter().map(|model| model.id.chars().count()).max().unwrap_or(0);
    for model in &models {
        let remark = if model.complete || model.kind == "other" { "" } else { "  incomplete" };
        print(format!("{:width$}  {:11} {:>9}{remark}\n", model.id, model.kind, size(model.bytes)))?;
    }
    Ok(())
}

pub fn remove(args: &RemoveArgs) -> Result<()> {
    for model in &args.models {
        let Removed { what, bytes } = hub::remove(model).with_context(|| model.to_string())?;
        print(format!("removed {what}, which frees {}\n", size(bytes)))?;
    }
    Ok(())
}
