//! One module for each subcommand.

#[cfg(feature = "server")]
pub mod batch;
pub mod bench;
#[cfg(feature = "hub")]
pub mod cache;
pub mod calibrate;
pub mod check;
pub mod diff;
pub mod doctor;
pub mod embed;
pub mod eval;
pub mod logits;
pub mod new;
pub mod profile;
pub mod programs;
pub mod quantize;
pub mod run;
#[cfg(feature = "server")]
pub mod serve;
pub mod tape;
pub mod tune;

/// A comparison has failed, and its report has been printed.
#[derive(Debug)]
pub struct Disagreement;

impl std::fmt::Display for Disagreement {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the comparison failed")
    }
}

impl std::error::Error for Disagreement {}

/// The result of a comparison whose report was `printed`. A failure stands even if nobody read the report.
pub fn concluded(agree: bool, printed: anyhow::Result<()>) -> anyhow::Result<()> {
    if agree { printed } else { Err(Disagreement.into()) }
}
