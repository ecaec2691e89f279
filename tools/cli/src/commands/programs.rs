//! `hipc programs`: the built-in files.

use anyhow::{Result, bail};
use hipc_programs::{FILES, file, names};

use crate::output::print;

/// The arguments of `hipc programs`.
#[derive(clap::Args)]
pub struct Args {
    /// A program's name or a library's path, to print that file
    name: Option<String>,
    /// Print the reference of primitives, steps and functions, as Markdown
    #[arg(long, conflicts_with = "name")]
    reference: bool,
}

pub fn main(args: &Args) -> Result<()> {
    if args.reference {
        return Ok(print(hipc_arch::programs::reference()?)?);
    }
    match &args.name {
        Some(name) => print_file(name),
        None => print_list(),
    }
}

/// The paths of the built-in files that lie in a folder, and so are not programs.
fn libraries() -> impl Iterator<Item = &'static str> {
    FILES.iter().map(|&(path, _)| path).filter(|path| path.contains('/'))
}

fn print_file(name: &str) -> Result<()> {
    let Some(text) = file(name).or(file(&format!("{name}.ron"))) else {
        let known: Vec<_> = names().chain(libraries()).collect();
        bail!("there is no built-in `{name}`; there are {}", known.join(", "));
    };
    Ok(print(text)?)
}

fn print_list() -> Result<()> {
    for name in names() {
        let program = hipc_arch::programs::load(name)?;
        print(format!("{name:<9} {}\n", program.doc))?;
        for (kind, container) in &program.containers {
            print(format!("{:<12}{kind}: {}\n", "", container.model_types.join(", ")))?;
        }
    }
    let paths: Vec<_> = libraries().collect();
    Ok(print(format!("\nlibraries: {}\n", paths.join(", ")))?)
}
