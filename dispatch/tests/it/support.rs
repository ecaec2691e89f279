//! Small models with random weights, and ways to run them.

use std::path::Path;
use std::sync::Arc;

use hipc_arch::{Checkpoint, Model, RANDOM_FORMATS, Random, programs};
use hipc_dispatch::{
    Capacity, DeviceKind, Engine, Feed, Generated, Gpus, Request, Sampling, Scheduler, Settings, Speculation, Want,
};
use hipc_ir::TensorId;
use hipc_ir::expand::{Facts, expand};
use hipc_ir::format::{Float, Format, Row, Weights};
use hipc_ir::graph::Graph;
use hipc_ir::syntax::ContainerKind;

pub const CONFIGS: [&str; 6] = ["llama", "qwen3-moe", "gemma4-e", "gemma4-moe", "qwen35", "qwen4"];
/// These have their configs among the programs' own cases.
pub const FAMILIES: [&str; 6] = ["gpt2", "qwen2", "mixtral", "phi3", "gemma3", "olmo2"];

/// Each with the format in which it is timed.
pub const PUBLISHED_GEOMETRIES: [(&str, &str); 5] = [
    ("gemma4-e4b", "q4_0"),
    ("gemma4-12b", "q4_0"),
    ("gemma4-26b-a4b", "q4_0"),
    ("qwen35-27b", "q4_k"),
    ("qwen35-35b-a3b", "q4_k"),
];

/// Targets, with a drafter of each kind.
pub const DRAFTERS: [(&str, &str); 3] = [("gemma4-e", "gemma4-assistant"), ("qwen35", "mtp"), ("qwen35", "dflash")];

/// The GPU of every test: `emulated`, or with `HIPC_TEST_GPU=cuda` the real driver's. A test fails if that is absent.
pub fn gpu() -> DeviceKind {
    match std::env::var("HIPC_TEST_GPU").as_deref() {
        Err(_) | Ok("emulated") => DeviceKind::Emulated,
        Ok("cuda") => DeviceKind::Cuda,
        Ok(other) => panic!("HIPC_TEST_GPU is `{other}`, and must be `emulated` or `cuda`"),
    }
}

/// So many cards. Where the driver shows fewer, some take turns on one GPU.
pub fn cards(count: usize) -> Gpus {
    let present = if gpu() == DeviceKind::Cuda { hipc_dispatch::health::gpus().unwrap() } else { count };
    Gpus::These((0..count).map(|card| card % present).collect())
}

pub fn tape_devices() -> [DeviceKind; 2] {
    [DeviceKind::Cpu, gpu()]
}

pub fn all_devices() -> [DeviceKind; 3] {
    [DeviceKind::Reference, DeviceKind::Cpu, gpu()]
}

pub fn checkpoint(config: &str) -> Checkpoint {
    let file = if FAMILIES.contains(&config) {
        format!("../programs/cases/models/{config}/config.json")
    } else {
        format!("tests/it/configs/{config}.json")
    };
    Checkpoint::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join(file)).unwrap()
}

pub fn built_in(config: &str) -> Model {
    let checkpoint = checkpoint(config);
    Model::bind(&programs::choose(&checkpoint, &[]).unwrap().1, &checkpoint).unwrap()
}

/// One that `--random` takes.
pub fn random_format(name: &str) -> Format {
    RANDOM_FORMATS.iter().find(|format| format.0 == name).unwrap().1
}

/// A published geometry with its widths and heads, but one layer of each kind, and few tokens and experts.
pub fn cut_down(geometry: &str, format: &str) -> Model {
    cut_down_with(geometry, format, |model, _| model)
}

/// `finish` may add a drafter from the same checkpoint.
pub fn cut_down_with(geometry: &str, format: &str, finish: impl FnOnce(Model, &Checkpoint) -> Model) -> Model {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../tools/bench/geometries/{geometry}.json"));
    let mut config: serde_json::Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    config["layer_types"] = serde_json::json!([config["layer_types"][0], "full_attention"]);
    config["num_hidden_layers"] = 2.into();
    config["mtp_num_hidden_layers"] = 1.into();
    for (key, value) in [("vocab_size", 2048), ("num_experts", 16), ("num_kv_shared_layers", 0)] {
        if let Some(own) = config.get_mut(key) {
            *own = value.into();
        }
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let checkpoint = Checkpoint::open(&folder.path().join("config.json")).unwrap();
    let model = Model::bind(&programs::choose(&checkpoint, &[]).unwrap().1, &checkpoint).unwrap();
    in_format(finish(model, &checkpoint), format)
}

pub fn drafted(target: &str, drafter: &str) -> Model {
    let own = checkpoint(if drafter == "mtp" { target } else { drafter });
    let choose = if drafter == "mtp" { programs::choose_head } else { programs::choose };
    let model = built_in(target).with_drafter(&choose(&own, &[]).unwrap().1, &own).unwrap();
    if drafter != "gemma4-assistant" {
        return model;
    }
    // Random integers would be no tokens.
    plant(model, "masked_embedding.token_ordering", |_, place| (place * 37 % 128) as f32)
}

/// A model from the text of its steps.
pub fn program(steps: &str, format: Format) -> Model {
    program_with("", steps, format)
}

/// The same with further `fields`, each of which ends in a comma.
pub fn program_with(fields: &str, steps: &str, format: Format) -> Model {
    let text = format!(
        r#"Program(version: 1, use: ["steps/sandwich.ron", "steps/prenorm.ron", "steps/hybrid.ron"], defaults: [Norm(eps: 1e-6)],
            {fields} steps: [{steps}], safetensors: (model_types: ["test"]))"#
    );
    let program = programs::parse("test.ron", &text).unwrap();
    let config = serde_json::json!({});
    let facts = Facts::of_config(&config, "config.json");
    let graph = Arc::new(expand(&program, &program.containers[&ContainerKind::Safetensors], &facts).unwrap());
    Model { weights: Arc::new(Random::new(graph.clone(), format)), graph, summary: None }
}

struct Planted<F> {
    model: (Arc<Graph>, Arc<dyn Weights>),
    name: &'static str,
    value: F,
}

impl<F: Fn(usize, usize) -> f32 + Send + Sync> Weights for Planted<F> {
    fn format(&self, tensor: TensorId) -> Format {
        if self.model.0.tensors[tensor].name == self.name {
            Format::Float(Float::F32)
        } else {
            self.model.1.format(tensor)
        }
    }

    fn read(&self, id: TensorId, row: usize, out: &mut Row) {
        let tensor = &self.model.0.tensors[id];
        if tensor.name != self.name {
            return self.model.1.read(id, row, out);
        }
        out.clear();
        for value in (0..tensor.columns()).map(|column| (self.value)(row, column)) {
            if tensor.integers {
                out.codes.extend((value as i64).to_le_bytes())
            } else {
                out.codes.extend(value.to_le_bytes())
            }
        }
    }
}

/// Gives one tensor these values, by row and column.
pub fn plant(model: Model, name: &'static str, value: impl Fn(usize, usize) -> f32 + Send + Sync + 'static) -> Model {
    assert!(model.graph.tensors.iter().any(|tensor| tensor.name == name));
    Model { weights: Arc::new(Planted { model: (model.graph.clone(), model.weights), name, value }), ..model }
}

/// Small pages, few splits and an early library, so that short texts cross every boundary.
pub fn settings(device: DeviceKind, context: usize) -> Settings {
    let mut settings = Settings::new(device, context);
    // The stand-in driver runs only the kernels that were compiled under it.
    let cache = std::env::var_os("STANDIN_CACHE").unwrap_or(env!("CARGO_TARGET_TMPDIR").into());
    settings.kernel_cache = Some(Path::new(&cache).join("test-kernels"));
    settings.threads = 1;
    settings.lowering.page = 32;
    settings.thresholds.attention_splits = 2;
    settings.thresholds.library_rows = Some(32);
    settings
}

pub fn engine(model: &Model, settings: &Settings) -> Engine {
    Engine::new(model.graph.clone(), model.weights.clone(), settings, &|_, _| {}).unwrap()
}

pub fn scheduler(model: &Model, settings: &Settings, capacity: Capacity, speculation: Speculation) -> Scheduler {
    let engine = engine(model, &Settings { sequences: capacity.sequences(), ..settings.clone() });
    Scheduler::new(engine, capacity, speculation).unwrap()
}

pub fn generate(scheduler: &mut Scheduler, request: Request) -> Generated {
    scheduler.generate(request, |_| std::ops::ControlFlow::Continue(())).unwrap()
}

pub fn tokens(model: &Model, count: usize, seed: u64) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.u32(..model.graph.token_limit() as u32)).collect()
}

/// Every position's logits, from a new sequence that is fed `rows` at a time.
pub fn logits(engine: &mut Engine, tokens: &[u32], rows: usize) -> Vec<f32> {
    let sequence = engine.open(Sampling::GREEDY).unwrap();
    let step = |tokens| {
        engine.run_batch(&[Feed { sequence: &sequence, tokens, want: Want::All }], false).unwrap();
        engine.logits().unwrap()
    };
    let logits = tokens.chunks(rows).flat_map(step).collect();
    engine.close(sequence);
    logits
}

pub fn run(model: &Model, device: DeviceKind, tokens: &[u32], rows: usize) -> Vec<f32> {
    logits(&mut engine(model, &settings(device, tokens.len())), tokens, rows)
}

pub fn same_bits(a: &[f32], b: &[f32]) -> bool {
    a.iter().map(|value| value.to_bits()).eq(b.iter().map(|value| value.to_bits()))
}

/// Each row's relative L2 distance, smallest first.
pub fn errors(found: &[f32], expected: &[f32], rows: usize) -> Vec<f64> {
    assert_eq!(found.len(), expected.len());
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    let distance = |(a, b): (&[f32], &[f32])| {
        norm(&mut a.iter().zip(b).map(|(a, b)| a - b)) / norm(&mut b.iter().copied()).max(1e-30)
    };
    let mut errors: Vec<_> =
        found.chunks(found.len() / rows).zip(expected.chunks(found.len() / rows)).map(distance).collect();
    assert!(errors.iter().all(|error| error.is_finite()));
    errors.sort_by(f64::total_cmp);
    errors
}

/// Every family's tiny model, by its name, with random weights.
pub fn seeded_families(format: &str) -> Vec<(String, Model)> {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("config.json");
    let cases = Path::new(env!("CARGO_MANIFEST_DIR")).join("../programs/cases/seeded").read_dir().unwrap();
    let mut cases = Vec::from_iter(cases.map(|entry| entry.unwrap().path()));
    cases.sort();
    assert!(cases.len() > 140);
    let family = |case: &std::path::PathBuf| {
        let stored: serde_json::Value = serde_json::from_slice(&std::fs::read(case).unwrap()).unwrap();
        std::fs::write(&config, stored["config"].to_string()).unwrap();
        let checkpoint = Checkpoint::open(&config).unwrap();
        let model = Model::bind(&programs::choose(&checkpoint, &[]).unwrap().1, &checkpoint).unwrap();
        (case.file_stem().unwrap().to_str().unwrap().to_owned(), in_format(model, format))
    };
    cases.iter().map(family).collect()
}

pub fn in_format(model: Model, format: &str) -> Model {
    Model { weights: Arc::new(Random::new(model.graph.clone(), random_format(format))), ..model }
}
