//! The arguments of `hipc quantize`.

use std::path::PathBuf;

use hipc_arch::GgmlType;

use crate::args::{ModelName, between, count};
use crate::quantize::presets::{Recipe, parse_type};

/// The arguments of `hipc quantize`.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").required(true))]
pub struct Args {
    #[command(flatten)]
    pub name: ModelName,
    /// The GGUF file to write
    #[arg(long, value_name = "FILE")]
    pub out: PathBuf,
    /// A GGML type for every matrix, such as Q4_0 or BF16, or a preset, such as Q4_K_M
    #[arg(long = "type", value_name = "T", group = "target", value_parser = Recipe::parse)]
    pub recipe: Option<Recipe>,
    /// Choose each matrix's type so that the file is at most this large, such as 4.5GB or 300MiB
    #[arg(long, value_name = "SIZE", group = "target", value_parser = size)]
    pub size: Option<u64>,
    /// The same for a mean number of bits for each weight
    #[arg(long, value_name = "BITS", group = "target", value_parser = between(1.0, 32.0))]
    pub bits: Option<f32>,
    /// The type of the token embedding, and of a head that is tied to it
    #[arg(long, value_name = "T", value_parser = parse_type)]
    pub embedding_type: Option<GgmlType>,
    /// The type of a head that is not tied
    #[arg(long, value_name = "T", value_parser = parse_type)]
    pub output_type: Option<GgmlType>,
    /// A UTF-8 text to calibrate on [default: the model writes one]
    #[arg(short = 'f', long, visible_alias = "file", value_name = "FILE")]
    pub text: Option<PathBuf>,
    /// Round against what `hipc calibrate --out` has stored; the text then only judges the result
    #[arg(long, value_name = "FILE", conflicts_with_all = ["size", "bits", "calibration_tokens", "save_text"])]
    pub hessians: Option<PathBuf>,
    /// The most tokens to calibrate on; 0 rounds each group alone
    #[arg(long, value_name = "N", default_value_t = 16384, value_parser = count(0..=1 << 24))]
    pub calibration_tokens: usize,
    /// Also write the text that was calibrated on
    #[arg(long, value_name = "FILE")]
    pub save_text: Option<PathBuf>,
    /// Decides the text that the model writes
    #[arg(long, value_name = "S", default_value_t = 0)]
    pub seed: u64,
    /// CPU threads [default: the physical cores]
    #[arg(long, value_name = "N", value_parser = count(1..=1024))]
    pub threads: Option<usize>,
    /// A folder of programs that `auto` tries before the built-in ones; may be repeated
    #[arg(long, value_name = "DIR")]
    pub programs: Vec<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

/// Bytes, from a number and a unit.
fn size(text: &str) -> Result<u64, String> {
    const UNITS: [(&str, u64); 9] = [
        ("B", 1),
        ("kB", 1000),
        ("MB", 1_000_000),
        ("GB", 1_000_000_000),
        ("TB", 1_000_000_000_000),
        ("KiB", 1 << 10),
        ("MiB", 1 << 20),
        ("GiB", 1 << 30),
        ("TiB", 1 << 40),
    ];
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text[number.len()..]));
    match (number.trim().parse::<f64>(), unit) {
        (Ok(number), Some(&(_, bytes))) if number.is_finite() && number > 0.0 => {
            Ok((number * bytes as f64).round() as u64)
        }
        _ => Err("expected a number and a unit, such as 4.5GB, 300MiB or 105453984B".into()),
    }
}
