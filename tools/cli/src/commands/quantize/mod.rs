//! `hipc quantize`: writes a model as a GGUF file.

mod args;
mod report;
mod tried;
mod types;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hipc_arch::{Conversion, Draft, GgmlType, Model};
use hipc_dispatch::{DeviceKind, Settings, warn};
use hipc_files::Temporary;
use hipc_ir::syntax::ContainerKind;
use hipc_runtime::{Loaded, Loader, Text};
use hipc_text::Tokenizer;
use serde_json::{Map, Value};

pub use self::args::Args;
use self::report::Report;
use self::types::Budget;
use crate::output::{OutputFile, destination, load_progress, print, print_json};
use crate::quantize::presets::file_type_of;
use crate::quantize::rounder::{Calibration, Rounder};
use crate::quantize::stored::StoredHessians;
use crate::quantize::stream::{Setup, Window};
use crate::quantize::texts::{Texts, Wanted};
use crate::quantize::{damage, judge};

const WINDOW: usize = 512;
/// The windows that the result is judged on.
const HELD_OUT_WINDOWS: usize = 4;
/// The tokens on which a conversion must give its source's logits, and the relative error that f32 may leave in those.
const CHECKED_TOKENS: usize = 8;
const CHECKED_ERROR: f64 = 1e-3;
const FILE_TYPE: &str = "general.file_type";

/// One run of the command, once its model has been opened.
struct Job<'a> {
    args: &'a Args,
    loaded: &'a Loaded,
    conversion: &'a Conversion,
    tokenizer: Option<&'a Tokenizer>,
    setup: Setup<'a>,
}

pub fn main(args: &Args) -> Result<()> {
    let started = Instant::now();
    ensure!(
        args.save_text.as_deref().map(destination) != Some(destination(&args.out)),
        "--out and --save-text must be different files"
    );
    if let Some(path) = &args.text {
        // It is an input that no output may replace, even where nothing is calibrated.
        hipc_files::open(path).with_context(|| path.display().to_string())?;
    }
    let loader =
        Loader { program_folders: args.programs.clone(), progress: Some(load_progress()), ..Loader::default() };
    let loaded = loader.open_weights(&args.name.program, &args.name.weights)?;
    let text = Text::of(&loaded.checkpoint)?;
    let conversion = Conversion::new(&loaded.definition, &loaded.checkpoint, &loaded.model, &args.programs)?;
    let keys = keys(&loaded, &conversion, &text)?;
    types::warn_of_idle_flags(args, &conversion);
    tried::warn_unless_it_agrees(&loaded.checkpoint);

    let out = OutputFile::create(&args.out)?;
    let scratch = Temporary::new(|| tempfile::tempdir_in(out.folder()))
        .with_context(|| format!("cannot write beside {}", args.out.display()))?;
    let mut settings = Settings::new(DeviceKind::Cpu, loaded.context(None, 0, WINDOW)?);
    settings.threads = args.threads.unwrap_or(settings.threads);
    rayon::ThreadPoolBuilder::new().num_threads(settings.threads).build_global()?;
    let setup = Setup { settings: &settings, scratch: scratch.path() };
    let job = Job { args, loaded: &loaded, conversion: &conversion, tokenizer: text.tokenizer.as_ref(), setup };

    let report = job.write(keys, out.draft_path(), started)?;
    out.finish()?;
    if args.json { print_json(&report) } else { Ok(print(report.text())?) }
}

/// All of the file's keys. The file's type is still to be settled.
fn keys(loaded: &Loaded, conversion: &Conversion, text: &Text) -> Result<Map<String, Value>> {
    let mut keys = conversion.keys.clone();
    keys.insert(FILE_TYPE.into(), 0.into());
    keys.insert("general.quantization_version".into(), 2.into());
    if loaded.checkpoint.kind == ContainerKind::Gguf {
        return Ok(keys);
    }
    keys.extend(text.defaults.gguf_keys());
    let architecture = keys["general.architecture"].as_str().unwrap_or_default();
    match &text.tokenizer {
        Some(tokenizer) => {
            let exported = tokenizer.export(architecture, loaded.model.graph.token_limit(), &text.defaults)?;
            exported.losses.iter().for_each(|loss| warn(format_args!("{loss}")));
            keys.extend(exported.keys);
        }
        None => {
            warn(format_args!(
                "{}: it has no tokenizer.json, so the file will take only token ids",
                loaded.checkpoint.path().display()
            ));
            keys.insert("tokenizer.ggml.model".into(), "none".into());
        }
    }
    Ok(keys)
}

impl Job<'_> {
    /// Fills the empty file at `path`. What can be refused is refused before the long work starts.
    fn write(&self, mut keys: Map<String, Value>, path: &Path, started: Instant) -> Result<Report> {
        let Self { args, loaded, conversion, setup, .. } = *self;
        let stored = args.hessians.as_deref().map(|path| StoredHessians::open(path, loaded, conversion)).transpose()?;
        ensure!(
            args.save_text.is_none() || self.tokenizer.is_some(),
            "{}: it has no tokenizer, which --save-text needs",
            args.name.weights
        );
        let saved_text = args.save_text.as_deref().map(OutputFile::create).transpose()?;
        let (types, texts) = match args.recipe {
            Some(recipe) => {
                let types = types::of_recipe(args, recipe, conversion);
                self.check(&types)?;
                let has_blocks = types.iter().any(|kind| kind.group().is_some());
                (types, if has_blocks { self.texts()? } else { Texts::default() })
            }
            None => {
                let budget = Budget::new(args, conversion, &keys)?;
                self.check(&[])?;
                let texts = self.texts()?;
                (self.blamed(budget.spend(conversion, &texts.calibration, setup))?, texts)
            }
        };
        ensure!(
            saved_text.is_none() || !texts.calibration.is_empty(),
            "--save-text has nothing to save: a file of floats, or --calibration-tokens 0, calibrates on no text"
        );
        let shares = report::shares(conversion, &types);
        let largest_share =
            shares.iter().max_by_key(|(_, share)| share.bytes).and_then(|(name, _)| GgmlType::named(name));
        let file_type = args.recipe.map_or_else(|| largest_share.and_then(file_type_of), |recipe| recipe.file_type());
        keys.insert(FILE_TYPE.into(), file_type.unwrap_or(0).into());

        let draft = Draft::create(conversion, &keys, &types, path)
            .with_context(|| format!("cannot write {}", args.out.display()))?;
        self.open_written(path)?;
        let calibration = match &stored {
            Some(stored) => Calibration::Stored(stored),
            None if texts.calibration.is_empty() => Calibration::None,
            None => Calibration::Sequential(&texts.calibration),
        };
        let scarce_experts =
            self.blamed(Rounder::new(conversion, &Arc::new(draft), setup).run(calibration, "rounding"))?;
        let held_out = self.judge(path, &texts.held_out)?;
        if let (Some(file), Some(tokenizer)) = (saved_text, self.tokenizer) {
            save_text(file, tokenizer, &texts.calibration)?;
        }
        let layout = conversion.layout(&keys, &types);
        Ok(Report {
            out: args.out.display().to_string(),
            bytes: layout.file_bytes,
            bits_per_weight: report::bits_per_weight(conversion, layout.file_bytes - layout.header.len() as u64),
            types: shares,
            calibration_tokens: texts.calibration.iter().map(Vec::len).sum(),
            hessians: args.hessians.as_ref().map(|path| path.display().to_string()),
            scarce_experts,
            held_out,
            seconds: started.elapsed().as_secs_f64(),
        })
    }

    /// Names the checkpoint in a fault that came up while it ran.
    fn blamed<T>(&self, result: Result<T>) -> Result<T> {
        result.with_context(|| self.loaded.checkpoint.path().display().to_string())
    }

    /// The weights must suit the `types`, if those are known. Where rows have moved, the reference executor must also give the
    /// same logits with them as without.
    fn check(&self, types: &[GgmlType]) -> Result<()> {
        self.blamed(damage::refuse(self.conversion, types))?;
        if !self.conversion.needs_a_run {
            return Ok(());
        }
        let windows = [self.loaded.random_tokens(CHECKED_TOKENS.min(self.setup.settings.context))];
        let mut settings = Settings { device: DeviceKind::Reference, ..self.setup.settings.clone() };
        settings.lowering.kv = Some(hipc_ir::tape::Kv::F32);
        let setup = Setup { settings: &settings, ..self.setup };
        let distance = self.blamed(judge::distance(
            &self.loaded.model,
            &self.conversion.model,
            &windows,
            setup,
            "checking the conversion",
        ))?;
        ensure!(
            distance.worst_error <= CHECKED_ERROR,
            "{}: it cannot be written as GGUF: with rows moved as the `gguf` container's `reordered_rows` and `reordered_columns` \
             say, its logits change by {:.1}%",
            self.loaded.checkpoint.path().display(),
            100.0 * distance.worst_error
        );
        Ok(())
    }

    fn texts(&self) -> Result<Texts> {
        let Self { args, loaded, tokenizer, setup, .. } = *self;
        let window = setup.settings.context;
        let calibration = if args.hessians.is_some() { 0 } else { args.calibration_tokens.div_ceil(window) };
        let wanted = Wanted { window, calibration, held_out: HELD_OUT_WINDOWS };
        match &args.text {
            Some(path) => Texts::of_file(path, loaded, wanted),
            None => Texts::written_by(loaded, tokenizer, wanted, setup.settings, args.seed),
        }
    }

    /// Its header is all that this needs, so a file that would not load is found before it is filled.
    fn open_written(&self, path: &Path) -> Result<Model> {
        let model = self.conversion.open_written(&self.loaded.definition, path);
        model.with_context(|| format!("{} would not load", self.args.out.display()))
    }

    /// Opens the file as any other, and measures how far it is from its source.
    fn judge(&self, path: &Path, windows: &[Window]) -> Result<Option<judge::Distance>> {
        if windows.is_empty() {
            return Ok(None);
        }
        let file = self.open_written(path)?;
        self.blamed(judge::distance(&self.loaded.model, &file, windows, self.setup, "judging the file")).map(Some)
    }
}

fn save_text(mut file: OutputFile, tokenizer: &Tokenizer, windows: &[Window]) -> Result<()> {
    let bytes = Vec::from_iter(windows.iter().flatten().flat_map(|&token| tokenizer.bytes(token)));
    file.write(String::from_utf8_lossy(&bytes).as_bytes())?;
    file.finish()
}
