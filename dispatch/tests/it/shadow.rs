//! The shadow diff as the sharp test of every launch, and as the finder of planted faults.

use hipc_arch::Model;
use hipc_dispatch::{Compared, DeviceKind, Want, shadow};
use hipc_ir::TensorId;
use hipc_ir::graph::Op;

use crate::support::*;

/// Those past eight times their noise.
fn wrong(ours: (&Model, DeviceKind), theirs: (&Model, DeviceKind)) -> Vec<Compared> {
    let tokens = tokens(ours.0, 48, 1);
    let steps = [(&tokens[..42], Want::Last), (&tokens[42..47], Want::All), (&tokens[47..], Want::All)];
    let [mut ours, mut theirs] = [ours, theirs].map(|(model, device)| engine(model, &settings(device, 48)));
    let compared = shadow(&mut ours, &mut theirs, &steps, &|_| {}).unwrap();
    assert!(compared.len() > 60);
    compared.into_iter().filter(|found| found.error > 8.0 * found.noise).collect()
}

#[test]
fn every_launch_agrees_with_its_shadow() {
    use DeviceKind::*;
    for config in CONFIGS {
        let mut model = built_in(config);
        if config == "qwen3-moe" {
            assert!(hipc_arch::Quantization::Q4_0.apply(&mut model));
        }
        for (device, against) in [(Cpu, Reference), (gpu(), Reference), (gpu(), Cpu), (Reference, Cpu)] {
            let wrong = wrong((&model, device), (&model, against));
            assert!(wrong.is_empty(), "{config} on {device:?} against {against:?}: {wrong:?}");
        }
    }
}

/// To its result, a kernel that drops its last column is one whose matrix has zeros there.
#[test]
fn a_dropped_column_is_blamed_on_its_own_launch_alone() {
    const NAME: &str = "layers.1.mlp.down_proj";
    let sound = built_in("llama");
    let id = TensorId(sound.graph.tensors.iter().position(|tensor| tensor.name == NAME).unwrap());
    let values = sound.weights.values(id, &sound.graph.tensors[id]);
    let width = sound.graph.tensors[id].columns();
    let faulty = plant(
        built_in("llama"),
        NAME,
        move |row, column| if column + 1 == width { 0.0 } else { values[row * width + column] },
    );
    for device in tape_devices() {
        let wrong = wrong((&faulty, device), (&sound, DeviceKind::Reference));
        assert_eq!(wrong.len(), 3, "one for each step: {wrong:?}");
        for found in wrong {
            // On a GPU the launch stores the product only after adding it to the residual.
            let product = std::iter::once(found.node).chain(sound.graph[found.node].inputs.clone());
            assert!(product.into_iter().any(|node| sound.graph[node].op == Op::Linear(id)));
            assert_eq!(
                (sound.graph.layer_of(found.node), sound.graph.step_of(found.node).step.as_str()),
                (Some(1), "Mlp")
            );
        }
    }
}

#[test]
fn state_is_compared_too() {
    let sound = built_in("qwen3-moe");
    let faulty = plant(built_in("qwen3-moe"), "layers.2.self_attn.k_norm", |_, _| 2.0);
    for device in tape_devices() {
        let wrong = wrong((&faulty, device), (&sound, DeviceKind::Reference));
        assert!(
            wrong.len() == 3
                && wrong.iter().all(|found| sound.graph[found.node].op == Op::CacheWrite(hipc_ir::CacheId(2))),
            "{wrong:?}"
        );
    }
}
