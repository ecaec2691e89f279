//! An abridged tape has each kernel of the whole one, and a length that the count of layers does not change.

use hipc_arch::{Model, RANDOM_FORMATS, Random};
use hipc_dispatch::Compiler;
use hipc_dispatch::Target;
use hipc_ir::format::Weights;
use hipc_ir::lower::{Options, Placement};
use hipc_ir::tape::Key;

use crate::support::*;

fn compiler(model: &Model, weights: &dyn Weights, placement: Placement) -> Compiler {
    Compiler::new(model.graph.clone(), weights, Target::Cuda(90), Options { placement, ..Options::default() })
}

#[test]
fn every_tape_keeps_its_kernels_and_passes_the_verifier() {
    let plain = CONFIGS.into_iter().chain(FAMILIES).map(built_in);
    for model in plain.chain(DRAFTERS.map(|(target, drafter)| drafted(target, drafter))) {
        let quantized = Random::new(model.graph.clone(), RANDOM_FORMATS[4].1);
        let split = Placement { main_layers: Some(2), host_experts: true, host_tables: true, ..Placement::default() };
        for compiler in [compiler(&model, &*model.weights, split), compiler(&model, &quantized, Placement::default())] {
            for (rows, wanted) in [(1, 1), (8, 8), (64, 16), (512, 1)] {
                for draft in [false, model.graph.drafter.is_some()] {
                    let whole = compiler.tape(Key { draft, ..Key::serving(rows, wanted, false) }).unwrap();
                    let short = compiler.abridge(&whole, rows > 16).unwrap();
                    let has = |kernel| short.tape.launches.iter().any(|launch| launch.kernel == kernel);
                    assert!(whole.launches.iter().all(|launch| has(launch.kernel)));
                    let mut origins = short.origins.iter().zip(&short.tape.launches);
                    assert!(origins.all(|(&at, launch)| whole.launches[at].kernel == launch.kernel));
                }
            }
        }
    }
}

#[test]
fn its_length_does_not_grow_with_the_layers() {
    let launches = |layers: usize, rows: usize| {
        let steps = format!(
            r#"Lookup(in: "token", out: "x", weight: "table", shape: "[50, 64]"),
            Layers(count: {layers}, scope: "layers.{{layer}}", steps: [
                Attention(heads: 2, kv_heads: 1, head_dim: 32, freq: "frequencies(100, 32)"), Mlp(width: 96, act: "'silu'"),
            ]), Logits()"#
        );
        let model = program(&steps, RANDOM_FORMATS[4].1);
        let compiler = compiler(&model, &*model.weights, Placement::default());
        let whole = compiler.tape(Key::serving(rows, 1, false)).unwrap();
        assert!(whole.launches.len() > 5 * layers);
        compiler.abridge(&whole, true).unwrap().tape.launches.len()
    };
    for rows in [1, 8, 512] {
        assert_eq!(launches(4, rows), launches(40, rows), "{rows} rows");
    }
}
