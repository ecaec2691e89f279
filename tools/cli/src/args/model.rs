//! The arguments that name a program and its weights.

use std::path::{Path, PathBuf};

use anyhow::Result;
use hipc_arch::{AdapterFloats, Quantization, RANDOM_FORMATS};
use hipc_ir::format::Format;
use hipc_runtime::{Loaded, Loader, Lora, Sort};

use super::values::{QUANTIZATIONS, one_of};
use super::{DeviceArgs, ModelName};
use crate::output::load_progress;

/// The program and the weights.
#[derive(clap::Args, Clone)]
pub struct ModelArgs {
    #[command(flatten)]
    pub name: ModelName,
    #[command(flatten)]
    pub binding: BindArgs,
}

/// The flags that say how those are bound.
#[derive(clap::Args, Clone, Default)]
pub struct BindArgs {
    /// A folder of programs that `auto` tries before the built-in ones; may be repeated
    #[arg(long, value_name = "DIR")]
    programs: Vec<PathBuf>,
    /// Quantize floating-point matrices while they load, or widen them to f32
    #[arg(long, value_name = "FORMAT", ignore_case = true, value_parser = one_of(&QUANTIZATIONS))]
    quantize: Option<Quantization>,
    /// A LoRA adapter: a PEFT folder, a GGUF file or a Hugging Face id, at a scale of 1 unless one is given; may be repeated
    #[arg(long, value_name = "PATH[:SCALE]", value_parser = lora)]
    lora: Vec<Lora>,
    /// A safetensors file of further tensors for the program to read; may be repeated
    #[arg(long, value_name = "FILE")]
    extra_weights: Vec<PathBuf>,
}

/// What follows the last colon is a scale if it is a number, and the whole is not the name of a file.
fn lora(text: &str) -> Result<Lora, String> {
    let is_present = |path: &str| hipc_files::is_present(Path::new(path));
    let whole = Lora { source: text.to_owned(), scale: 1.0 };
    if is_present(text) {
        return Ok(whole);
    }
    let Some((source, rest)) = text.rsplit_once(':') else { return Ok(whole) };
    match rest.parse::<f32>() {
        Ok(scale) if scale.is_finite() => Ok(Lora { source: source.to_owned(), scale }),
        // The colon is that of a Hub id's choice, or of an address.
        Err(_) if !is_present(source) => Ok(whole),
        _ => Err(format!("the scale `{rest}` is not a finite number")),
    }
}

impl BindArgs {
    /// `context` is the command's `--context`.
    pub fn loader(&self, context: Option<usize>) -> Loader {
        Loader {
            program_folders: self.programs.clone(),
            quantize: self.quantize,
            extra_weights: self.extra_weights.clone(),
            adapters: self.lora.clone(),
            adapter_floats: AdapterFloats::Narrow,
            context,
            headers_suffice: false,
            progress: Some(load_progress()),
            ..Loader::default()
        }
    }

    /// The same for a command that reads no weight, and so takes any sort of model.
    pub fn header_loader(&self, context: Option<usize>) -> Loader {
        Loader { sort: Sort::Any, headers_suffice: true, ..self.loader(context) }
    }

    /// For another model, which only finds its program in the same way.
    #[cfg(feature = "server")]
    pub fn for_another_model(&self) -> Self {
        Self { programs: self.programs.clone(), ..Self::default() }
    }

    /// For weights that serve as a reference, which are neither quantized nor adapted.
    pub fn for_reference(&self) -> Self {
        Self { programs: self.programs.clone(), extra_weights: self.extra_weights.clone(), ..Self::default() }
    }
}

/// The flag that replaces the weights.
#[derive(clap::Args)]
pub struct RandomArgs {
    /// Use random weights of this format; a bare `config.json` will then do
    #[arg(long, value_name = "FORMAT", ignore_case = true, conflicts_with = "quantize", value_parser = one_of(&RANDOM_FORMATS))]
    pub random: Option<Format>,
}

impl ModelArgs {
    /// Reads no weight, and accepts a bare config.
    pub fn describe(&self, random: Option<Format>, context: Option<usize>) -> Result<Loaded> {
        let loaded = self.binding.header_loader(context).open(&self.name.program, &self.name.weights)?;
        loaded.warn_of_unknown_formats(random);
        Ok(loaded.randomized(random))
    }

    /// For a decoder that is to run on text, with its own weights or with random ones.
    pub fn load(&self, random: Option<Format>, device: &DeviceArgs) -> Result<Loaded> {
        self.load_with(&self.loader(device), random)
    }

    /// What loads it for a device.
    pub fn loader(&self, device: &DeviceArgs) -> Loader {
        let adapter_floats = if device.is_reference() { AdapterFloats::AsStored } else { AdapterFloats::Narrow };
        Loader { adapter_floats, ..self.binding.loader(device.context) }
    }

    pub fn load_with(&self, loader: &Loader, random: Option<Format>) -> Result<Loaded> {
        let ModelName { program, weights } = &self.name;
        if random.is_some() {
            return Ok(loader.open(program, weights)?.randomized(random));
        }
        loader.open_weights(program, weights)
    }
}
