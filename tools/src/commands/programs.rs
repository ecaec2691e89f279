//! `hipc programs`: the built-in files.

use anyhow::{Context, Result};
use hipc_programs::{FILES, file, names};

use crate::output::print;

#[derive(clap::Args)]
pub struct Args {
    /// A program's name or a library's path, to print that file
    name: Option<String>,
    /// Print the reference of primitives, steps and functions, as Markdown
    #[arg(long, conflicts_with = "name")]
    reference: bool,
}

pub fn main(args: &Args) -> Result<()> {
    let libraries = || FILES.iter().map(|file| file.0).filter(|path| path.contains('/'));
    if args.reference {
        return Ok(print(hipc_arch::programs::reference()?)?);
    }
    if let Some(name) = &args.name {
        let unknown = || {
            format!(
                "there is no built-in `{name}`; there are {}",
                Vec::from_iter(names().chain(libraries())).join(", ")
            )
        };
        return Ok(print(file(name).or(file(&format!("{name}.ron"))).with_context(unknown)?)?);
    }
    for name in names() {
        let program = hipc_arch::programs::load(name)?;
        print(format!("{name:<10}{}\n", program.doc))?;
        for (kind, container) in &program.containers {
            print(format!("{:<12}{kind}: {}\n", "", container.model_types.join(", ")))?;
        }
    }
    Ok(print(format!("\nlibraries: {}\n", Vec::from_iter(libraries()).join(", ")))?)
}
