//! Every format gives the values that its formula does, however a file fuses or stacks its matrices.

use fastrand::Rng;
use half::{bf16, f16};
use hipc_arch::{BLOCK_TYPES, Model};
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::common::{EXPERTS, MATRIX, config, keys, load, refused, values};
use crate::reference::{code, e2m1, e4m3, e8m0, ggml};
use crate::write::{BLOCKS, BOOKS, Kind, Tensor};

const ROWS: usize = 5;
const MLX_MODES: [(&str, usize, usize); 3] = [("nvfp4", 4, 16), ("mxfp4", 4, 32), ("mxfp8", 8, 32)];

/// A matrix as it is stored, with each tensor named by its suffix, and the weights that it stands for.
struct Matrix {
    planes: Vec<Tensor>,
    values: Vec<f64>,
}

fn plane(suffix: &str, dtype: &str, columns: usize, bytes: Vec<u8>) -> Tensor {
    Tensor::new(suffix, dtype, &[ROWS, columns], bytes)
}

/// The tensors of a module that holds `parts` one after another.
fn module(name: &str, leading: &[usize], parts: &[&Matrix]) -> Vec<Tensor> {
    let joined = parts[0].planes.iter().enumerate().map(|(at, first)| {
        let bytes = parts.iter().flat_map(|part| part.planes[at].bytes.clone()).collect();
        Tensor::new(&format!("{name}{}", first.name), first.kind.0, &[leading, &first.shape[1..]].concat(), bytes)
    });
    joined.collect()
}

/// `matrices` has each expert's gate, then its up. These are one of the two, for all experts.
fn every_other(matrices: &[Matrix], first: usize) -> Vec<&Matrix> {
    matrices.iter().skip(first).step_by(2).collect()
}

fn stacked(matrices: &[Matrix]) -> Vec<Tensor> {
    let stack = |name, first| module(name, &[3, ROWS], &every_other(matrices, first));
    [stack("experts.gate", 0), stack("experts.up", 1)].concat()
}

fn expert_name(at: usize) -> String {
    format!("experts.{}.{}", at / 2, ["gate", "up"][at % 2])
}

fn apart(matrices: &[Matrix]) -> Vec<Tensor> {
    matrices.iter().enumerate().flat_map(|(at, matrix)| module(&expert_name(at), &[ROWS], &[matrix])).collect()
}

/// Allows for the rounding of a global scale and of the product with it, and no more.
#[track_caller]
fn assert_close(found: &[f32], expected: &[f64], case: &str) {
    assert_eq!(found.len(), expected.len(), "{case}");
    for (at, (&found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (f64::from(found) - expected).abs() <= 2e-7 * expected.abs(),
            "{case}, at {at}: {found} for {expected}"
        );
    }
}

#[track_caller]
fn assert_experts(model: &Model, matrices: &[Matrix], case: &str) {
    for (first, name) in ["experts.gate", "experts.up"].into_iter().enumerate() {
        let expected: Vec<_> = every_other(matrices, first).iter().flat_map(|matrix| matrix.values.clone()).collect();
        assert_close(&values(model, name), &expected, &format!("{name} of {case}"));
    }
}

fn assert_every_layout(config: &Value, case: &str, make: impl FnMut() -> Matrix) {
    let matrices: Vec<_> = std::iter::repeat_with(make).take(6).collect();
    let all: Vec<_> = matrices.iter().collect();
    let fused_apart =
        all.chunks(2).enumerate().flat_map(|(at, pair)| module(&format!("experts.{at}.gate_up"), &[2 * ROWS], pair));
    let layouts = [
        ("stacked", stacked(&matrices)),
        ("apart", apart(&matrices)),
        ("fused and stacked", module("experts.gate_up", &[3, 2 * ROWS], &all)),
        ("fused and apart", fused_apart.collect()),
    ];
    for (layout, tensors) in layouts {
        assert_experts(&load(EXPERTS, config, &tensors).unwrap(), &matrices, &format!("{case}, {layout}"));
    }
}

/// Two blocks in each row, of any bytes that stand for finite weights.
fn ggml_matrix(random: &mut Rng, (name, _, weights, size): Kind) -> Matrix {
    let mut bytes = Vec::new();
    let mut values = Vec::new();
    while bytes.len() < ROWS * 2 * size {
        let block: Vec<_> = (0..size).map(|_| random.u8(..)).collect();
        let decoded: Vec<_> = (0..weights).map(|i| ggml(name, &block, i)).collect();
        if decoded.iter().all(|value| value.abs() < 1e30) {
            bytes.extend(block);
            values.extend(decoded);
        }
    }
    Matrix { planes: vec![plane(".weight", name, 2 * weights, bytes)], values }
}

/// Any bytes but those that E4M3 reads as NaN.
fn finite_bytes(random: &mut Rng, count: usize) -> Vec<u8> {
    std::iter::repeat_with(|| random.u8(..)).filter(|byte| byte % 128 != 127).take(count).collect()
}

fn mlx_matrix(random: &mut Rng, columns: usize, (mode, bits, group): (&str, usize, usize), float: &str) -> Matrix {
    let codes = finite_bytes(random, ROWS * columns * bits / 8);
    let groups = columns / group;
    // Signed, and exact in each of the three float types.
    let mut numbers = || (0..ROWS * groups).map(|_| f32::from(random.i8(..)) / 64.0).collect::<Vec<_>>();
    let scales = numbers();
    let biases = numbers();
    let encode = |&number: &f32| match float {
        "BF16" => bf16::from_f32(number).to_le_bytes().to_vec(),
        "F16" => f16::from_f32(number).to_le_bytes().to_vec(),
        _ => number.to_le_bytes().to_vec(),
    };
    let range = if mode == "nvfp4" { 0..127 } else { 100..150 };
    let bytes: Vec<_> = (0..ROWS * groups).map(|_| random.u8(range.clone())).collect();
    let value = |i: usize| match (mode, code(&codes, bits, i), i / group) {
        ("affine", code, at) => f64::from(scales[at]) * f64::from(code) + f64::from(biases[at]),
        ("nvfp4", code, at) => e4m3(bytes[at]) * e2m1(code),
        ("mxfp4", code, at) => e8m0(bytes[at]) * e2m1(code),
        (_, code, at) => e8m0(bytes[at]) * e4m3(code),
    };
    let values = (0..ROWS * columns).map(value).collect();
    let mut planes = vec![plane(".weight", "U32", columns * bits / 32, codes)];
    if mode == "affine" {
        planes.push(plane(".scales", float, groups, scales.iter().flat_map(encode).collect()));
        planes.push(plane(".biases", float, groups, biases.iter().flat_map(encode).collect()));
    } else {
        planes.push(plane(".scales", "U8", groups, bytes));
    }
    Matrix { planes, values }
}

/// The fixture holds blocks with the values that gguf-py gives them.
#[test]
fn every_block_type_dequantizes_exactly() {
    let fixture = SafeTensors::deserialize(include_bytes!("../fixtures/blocks.safetensors")).unwrap();
    assert_eq!(BLOCK_TYPES.len(), BLOCKS.len() + BOOKS.len());
    for (name, _, weights, size) in BLOCKS {
        let data = |part: &str| fixture.tensor(&format!("{name}.{part}")).unwrap().data().to_vec();
        let bytes = data("bytes");
        let floats = data("values");
        let expected: Vec<_> = floats.as_chunks::<4>().0.iter().map(|&float| f32::from_le_bytes(float)).collect();
        let by_formula = bytes.chunks(size).flat_map(|block| (0..weights).map(move |i| ggml(name, block, i) as f32));
        assert_eq!(by_formula.collect::<Vec<_>>(), expected, "the formula for {name}");
        let columns = expected.len() / 2;
        let model = load(MATRIX, &keys(2, columns), &[Tensor::new("w.weight", name, &[2, columns], bytes)]).unwrap();
        assert_eq!(values(&model, "w"), expected, "{name}");
    }
}

#[test]
fn every_code_book_and_ternary_type_dequantizes_as_in_gguf_py() {
    let fixture = SafeTensors::deserialize(include_bytes!("../fixtures/books.safetensors")).unwrap();
    for (name, ..) in BOOKS {
        let data = |part: &str| fixture.tensor(&format!("{name}.{part}")).unwrap().data().to_vec();
        let expected = Vec::from_iter(data("values").as_chunks::<4>().0.iter().map(|&float| f32::from_le_bytes(float)));
        let columns = expected.len() / 2;
        let model =
            load(MATRIX, &keys(2, columns), &[Tensor::new("w.weight", name, &[2, columns], data("bytes"))]).unwrap();
        assert_eq!(values(&model, "w"), expected, "{name}");
    }
}

/// A block's values are the same wherever it is, so a fused matrix must give those of its parts.
#[test]
fn cutting_and_stacking_commute_with_looking_up_code_books() {
    let mut random = Rng::with_seed(4);
    for (name, _, weights, size) in BOOKS {
        let matrix = || {
            // With these bits clear, any two bytes are a small f16, and so are any four high nibbles.
            let bytes = Vec::from_iter((0..ROWS * 2 * size).map(|_| random.u8(..) & 0x3f));
            let planes = vec![plane(".weight", name, 2 * weights, bytes)];
            let alone =
                load(MATRIX, &keys(ROWS, 2 * weights), &[Tensor { name: "w.weight".into(), ..planes[0].clone() }]);
            Matrix { planes, values: values(&alone.unwrap(), "w").into_iter().map(f64::from).collect() }
        };
        assert_every_layout(&keys(ROWS, 2 * weights), name, matrix);
    }
}

#[test]
fn cutting_and_stacking_commute_with_dequantizing_ggml_blocks() {
    let mut random = Rng::with_seed(1);
    for kind in BLOCKS {
        assert_every_layout(&keys(ROWS, 2 * kind.2), kind.0, || ggml_matrix(&mut random, kind));
    }
}

#[test]
fn cutting_and_stacking_commute_with_dequantizing_mlx() {
    let mut random = Rng::with_seed(2);
    let affine = [2, 3, 4, 5, 6, 8].into_iter().flat_map(|bits| [32, 64, 128].map(|group| ("affine", bits, group)));
    for (format, float) in affine.chain(MLX_MODES).zip(["BF16", "F16", "F32", "BF16"].into_iter().cycle()) {
        let (mode, bits, group) = format;
        let config = config(ROWS, 384, json!({"quantization": {"mode": mode, "bits": bits, "group_size": group}}));
        assert_every_layout(&config, &format!("{format:?}"), || mlx_matrix(&mut random, 384, format, float));
    }
}

#[test]
fn an_mlx_override_has_its_own_width_and_is_affine() {
    let mut random = Rng::with_seed(3);
    for model in [("affine", 4, 64), MLX_MODES[0]] {
        let formats = [model, ("affine", 8, 32)].into_iter().cycle().take(6);
        let matrices: Vec<_> = formats.map(|format| mlx_matrix(&mut random, 128, format, "BF16")).collect();
        let mut table = json!({"mode": model.0, "bits": model.1, "group_size": model.2});
        let with =
            |table: &Value| load(EXPERTS, &config(ROWS, 128, json!({"quantization": table})), &stacked(&matrices));
        refused(with(&table), &["`experts.up.weight`", "contradicts the config's 4 bits"]);
        table["experts.up"] = json!({"bits": 8, "group_size": 32});
        assert_experts(&with(&table).unwrap(), &matrices, model.0);
    }
}

#[test]
fn each_nvfp4_writer_keeps_its_convention_for_every_plane_and_expert() {
    let mut random = Rng::with_seed(4);
    let factors = [0.5f32, 0.75, 1.25, 3.0, 0.046875, 7.0];
    let mut mlx: Vec<_> = factors.iter().map(|_| mlx_matrix(&mut random, 64, MLX_MODES[0], "")).collect();
    for (matrix, factor) in mlx.iter_mut().zip(factors) {
        matrix.values.iter_mut().for_each(|value| *value *= f64::from(factor));
    }
    type Planes<'a> = &'a dyn Fn(&[u8], &[u8]) -> Vec<Tensor>;
    let rewritten = |planes: Planes| -> Vec<Matrix> {
        let each = mlx.iter().map(|old| planes(&old.planes[0].bytes, &old.planes[1].bytes));
        each.map(|planes| Matrix { planes, values: Vec::new() }).collect()
    };
    let one_by_one = |codes_suffix: &str, global: &str, shape: &[usize], stored: fn(f32) -> f32| {
        let mut tensors = apart(&rewritten(&|codes, scales| {
            vec![plane(codes_suffix, "U8", 32, codes.to_vec()), plane(".weight_scale", "F8_E4M3", 4, scales.to_vec())]
        }));
        for (at, factor) in factors.into_iter().enumerate() {
            tensors.push(Tensor::floats(&(expert_name(at) + global), shape, &[stored(factor)]));
            tensors.push(Tensor::floats(&(expert_name(at) + ".input_scale"), shape, &[9.0]));
        }
        tensors
    };
    let in_stacks = |matrices: &[Matrix], global: &str, times: f32| {
        let scales = |name: &str, first: usize| {
            Tensor::floats(&format!("experts.{name}{global}"), &[3], &[0, 2, 4].map(|at| factors[first + at] * times))
        };
        [stacked(matrices), vec![scales("gate", 0), scales("up", 1)]].concat()
    };
    // A row is one block: four scales, then for each 16 weights 8 bytes with the first half in their low nibbles.
    let blocks = rewritten(&|codes, scales| {
        let rows = codes.chunks(32).zip(scales.chunks(4)).flat_map(|(codes, scales)| {
            let pair =
                move |at: usize| code(codes, 4, at / 8 * 16 + at % 8) + 16 * code(codes, 4, at / 8 * 16 + at % 8 + 8);
            scales.iter().copied().chain((0..32).map(pair))
        });
        vec![plane(".weight", "NVFP4", 64, rows.collect())]
    });
    let declared = |table: Value| config(ROWS, 64, json!({"quantization_config": table}));
    let writers = [
        (
            declared(json!({"quant_method": "modelopt", "quant_algo": "NVFP4"})),
            one_by_one(".weight", ".weight_scale_2", &[], |factor| factor),
        ),
        (
            declared(json!({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"})),
            one_by_one(".weight_packed", ".weight_global_scale", &[1], f32::recip),
        ),
        (
            declared(json!({"mode": "nvfp4", "bits": 4, "group_size": 16, "global_scale": true})),
            in_stacks(&mlx, ".global_scale", 2688.0),
        ),
        (keys(ROWS, 64), in_stacks(&blocks, ".scale", 1.0)),
    ];
    for (config, tensors) in writers {
        assert_experts(&load(EXPERTS, &config, &tensors).unwrap(), &mlx, &config.to_string());
    }
}

#[test]
fn an_fp8_grid_rounds_up_within_each_expert() {
    // The second tile of rows holds the end of gate and the start of up, and the last tiles are partial.
    let rows = 150;
    let columns = 130;
    let mut random = Rng::with_seed(5);
    let codes = finite_bytes(&mut random, 3 * 2 * rows * columns);
    let scales: Vec<_> = (0..3 * 3 * 2).map(|_| random.f32() + 0.5).collect();
    let value = |matrix: usize, i: usize| {
        let expert = matrix / 2;
        let row = matrix % 2 * rows + i / columns;
        e4m3(codes[matrix * rows * columns + i]) * f64::from(scales[(expert * 3 + row / 128) * 2 + i % columns / 128])
    };
    let matrices: Vec<_> = (0..6)
        .map(|at| Matrix { planes: Vec::new(), values: (0..rows * columns).map(|i| value(at, i)).collect() })
        .collect();
    let tensors = [
        Tensor::new("experts.gate_up.weight", "F8_E4M3", &[3, 2 * rows, columns], codes),
        Tensor::floats("experts.gate_up.weight_scale_inv", &[3, 3, 2], &scales),
    ];
    let declared = json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}});
    assert_experts(&load(EXPERTS, &config(rows, columns, declared), &tensors).unwrap(), &matrices, "FP8");
}

#[test]
fn fp8_that_is_stored_transposed_keeps_its_blocks() {
    let program = MATRIX.replace("safetensors: (", r#"safetensors: (tensors: [Transpose(["w"])],"#);
    let (rows, columns) = (40, 96);
    let codes = finite_bytes(&mut Rng::with_seed(5), rows * columns);
    let scales = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
    let weight = |at: usize| {
        let (row, column) = (at / columns, at % columns);
        e4m3(codes[column * rows + row]) * f64::from(scales[column / 32 * 2 + row / 32])
    };
    let expected = Vec::from_iter((0..rows * columns).map(weight));
    let tensors = [
        Tensor::new("w.weight", "F8_E4M3", &[columns, rows], codes),
        Tensor::floats("w.weight_scale_inv", &[3, 2], &scales),
    ];
    let declared = json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}});
    assert_close(
        &values(&load(&program, &config(rows, columns, declared), &tensors).unwrap(), "w"),
        &expected,
        "transposed",
    );
}
