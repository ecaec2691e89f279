//! Every format's kernels, at widths that are no multiple of the usual tiles, against f64.

use hipc_arch::{BLOCK_TYPES, Model};
use hipc_dispatch::{DeviceKind, Isa, Settings};
use hipc_ir::TensorId;
use hipc_ir::format::{Code, Float, Format, NESTED_COLUMNS, Quantized, Scale};
use hipc_ir::tape::Matrix;
use hipc_kernels::layout::{Layout, Order};

use crate::support::*;

const OUTPUTS: usize = 37;

/// Each kind of code and of scale that a reader gives.
pub fn formats() -> Vec<Format> {
    let mut later = Vec::new();
    for format in later_formats() {
        if !later.contains(&format) {
            later.push(format);
        }
    }
    [first_formats(), later].concat()
}

/// The count of GGML's types among the [`first_formats`].
const FIRST_BLOCK_TYPES: usize = 14;

fn plain(code: Code, group: usize, scale: Scale) -> Quantized {
    Quantized { code, group, scale, bias: false, row_scale: false }
}

/// Those that the first digests of `cpu_bits` do not cover.
pub fn later_formats() -> Vec<Format> {
    let others = [
        plain(Code::Int { bits: 4, zero: 8 }, 16, Scale::Float(Float::Bf16)),
        Quantized { bias: true, ..plain(Code::Int { bits: 4, zero: 0 }, 128, Scale::Float(Float::F32)) },
    ];
    BLOCK_TYPES[FIRST_BLOCK_TYPES..].iter().map(|kind| kind.format).chain(others).map(Format::Quantized).collect()
}

/// The digests of `cpu_bits` depend on this list, so it stays as it is.
pub fn first_formats() -> Vec<Format> {
    let affine = [
        (2, 32, Float::Bf16),
        (3, 64, Float::F16),
        (4, 64, Float::Bf16),
        (5, 32, Float::F32),
        (6, 64, Float::Bf16),
        (8, 128, Float::Bf16),
    ];
    let affine = affine.map(|(bits, group, float)| Quantized {
        bias: true,
        ..plain(Code::Int { bits, zero: 0 }, group, Scale::Float(float))
    });
    let others = [
        Quantized { row_scale: true, ..plain(Code::E2M1, 16, Scale::E4M3) },
        plain(Code::E4M3, 32, Scale::E8M0),
        plain(Code::E4M3, 128, Scale::Float(Float::F32)),
    ];
    let quantized = BLOCK_TYPES[..FIRST_BLOCK_TYPES]
        .iter()
        .map(|kind| kind.format)
        .chain(affine)
        .chain(others)
        .map(Format::Quantized);
    [Float::Bf16, Float::F16, Float::F32].map(Format::Float).into_iter().chain(quantized).collect()
}

fn widths(format: Format) -> Vec<usize> {
    let whole = match format {
        Format::Quantized(Quantized { scale: Scale::Nested | Scale::NestedOdd, .. }) => NESTED_COLUMNS,
        // Scales that are a tensor of their own may end in a part of a group.
        Format::Quantized(Quantized { group: 128, scale: Scale::Float(Float::F32), .. }) | Format::Float(_) => 1,
        Format::Quantized(format) => format.group,
    };
    [33, 48, 704, 2112, 2816].into_iter().filter(|width| width % whole == 0).collect()
}

/// Inputs that bf16 and int8 both hold exactly. Token 0 is zero but for its last element.
fn input(token: usize, column: usize, width: usize) -> f32 {
    match token {
        0 => f32::from(column == width - 1) * 127.0 / 64.0,
        _ if column.is_multiple_of(32) => 127.0 / 64.0,
        _ => ((token * 7919 + column * column * 31) % 255) as f32 / 64.0 - 127.0 / 64.0,
    }
}

/// The product with `matrix`, with two of three `experts`, and a row of `matrix` as a table.
fn model(format: Format, width: usize) -> Model {
    let steps = format!(
        r#"Lookup(in: "token", out: "x", weight: "inputs", shape: "[{OUTPUTS}, {width}]"),
        Linear(out: "dense", weight: "matrix", shape: "[{OUTPUTS}]"),
        Experts(out: "routed", count: 3, ids: "concat(token % 3, (token + 1) % 3)", mix: "[1, 2]", steps: [Linear(weight: "experts", shape: "[{OUTPUTS}]")]),
        Lookup(in: "token", out: "row", weight: "matrix", shape: "[{OUTPUTS}, {width}]"),
        Logits(in: "concat(dense, routed, row)")"#
    );
    let mut model = program(&steps, format);
    model.weights = std::sync::Arc::new(hipc_arch::Random::everywhere(model.graph.clone(), format));
    plant(model, "inputs", move |token, column| input(token, column, width))
}

fn check(model: &Model, found: &[f32], tokens: &[u32], tolerance: f64, what: &str) {
    let [matrix, experts] = [1, 2].map(|id| model.weights.values(TensorId(id), &model.graph.tensors[id]));
    let width = matrix.len() / OUTPUTS;
    for (&token, found) in tokens.iter().zip(found.chunks(2 * OUTPUTS + width)) {
        let token = token as usize;
        let product = |row: &[f32]| {
            row.iter()
                .enumerate()
                .map(|(at, &weight)| f64::from(weight) * f64::from(input(token, at, width)))
                .sum::<f64>()
        };
        let expert = |nth: usize, row: usize| product(&experts[((token + nth) % 3 * OUTPUTS + row) * width..][..width]);
        let routed = (0..OUTPUTS).map(|row| expert(0, row) + 2.0 * expert(1, row));
        let expected: Vec<_> = matrix.chunks(width).map(product).chain(routed).map(|value| value as f32).collect();
        let errors = errors(&found[..2 * OUTPUTS], &expected, 2);
        assert!(errors[1] < tolerance, "{what}, token {token}: {errors:?}");
        assert_eq!(found[2 * OUTPUTS..], matrix[token * width..][..width], "{what}, token {token}");
    }
}

#[test]
fn on_every_instruction_set() {
    let tokens: Vec<_> = (0..OUTPUTS as u32).collect();
    for (format, width) in
        formats().into_iter().flat_map(|format| widths(format).into_iter().map(move |width| (format, width)))
    {
        let model = model(format, width);
        let single = run(&model, DeviceKind::Cpu, &tokens, 1);
        check(&model, &single, &tokens, 3e-5, &format!("{format} at {width}"));
        for isa in Isa::available() {
            let mut engine = engine(&model, &Settings { isa, threads: 2, ..settings(DeviceKind::Cpu, OUTPUTS) });
            for rows in [2, 3, 5, 8, 16, 17] {
                assert!(
                    same_bits(&logits(&mut engine, &tokens, rows), &single),
                    "{format} at {width}: {rows} rows, {isa:?}"
                );
            }
        }
    }
}

/// Each width takes a compilation, so a format gets only its narrowest and its widest on more than one row.
fn on_a_gpu(formats: impl Iterator<Item = Format>) {
    let tokens: Vec<_> = (0..33).collect();
    for format in formats {
        let widths = widths(format);
        for &width in widths.iter().filter(|&&width| width == widths[0] || width >= 704) {
            let model = model(format, width);
            let what = format!("{format} at {width}");
            let mut engine = engine(&model, &settings(gpu(), 33));
            let is_narrowest = width == widths[0];
            let single = logits(&mut engine, &tokens[..if is_narrowest { 11 } else { 2 }], 1);
            check(&model, &single, &tokens, 3e-5, &what);
            if is_narrowest || Some(&width) == widths.last() {
                // The tiled matmul, which splits the widest's columns.
                check(&model, &logits(&mut engine, &tokens[..17], 17), &tokens, 3e-5, &what);
            }
            if is_narrowest {
                assert!(same_bits(&logits(&mut engine, &tokens[..11], 11), &single), "{what}");
                // The library's weights are rounded to bf16, and so are those of experts with so many rows.
                check(&model, &logits(&mut engine, &tokens, 33), &tokens, 5e-3, &what);
            }
        }
    }
}

#[test]
fn on_a_gpu_first_half() {
    on_a_gpu(formats().into_iter().step_by(2));
}

#[test]
fn on_a_gpu_second_half() {
    on_a_gpu(formats().into_iter().skip(1).step_by(2));
}

#[test]
fn packing_in_pieces_equals_packing_whole() {
    for format in formats() {
        let model = model(format, 2816);
        for order in [Order::Tiles, Order::Rows] {
            let layout = Layout::new(Matrix { format, experts: 3, rows: OUTPUTS, columns: 2816 }, order);
            let mut whole = vec![0; layout.bytes()];
            let mut pieces = vec![0; layout.bytes()];
            layout.pack(&*model.weights, TensorId(2), 0, &mut whole);
            for (nth, piece) in pieces.chunks_mut(5 * layout.tile_bytes).enumerate() {
                layout.pack(&*model.weights, TensorId(2), 5 * nth, piece);
            }
            assert!(whole == pieces && whole.iter().any(|&byte| byte != 0), "{format}");
        }
    }
}

/// A one-hot input reads one column back through the CPU's kernels.
#[test]
fn packing_round_trips() {
    for format in formats() {
        let steps =
            r#"Linear(in: "127 * (range(256) == token)", out: "x", weight: "matrix", shape: "[256]"), Logits()"#;
        let model = program(steps, format);
        let matrix = model.weights.values(TensorId(0), &model.graph.tensors[0]);
        let tokens = Vec::from_iter(0..256);
        for (at, found) in run(&model, DeviceKind::Cpu, &tokens, 256).into_iter().enumerate() {
            // One step of the finest format is a thousand times this.
            assert!((found / 127.0 - matrix[at % 256 * 256 + at / 256]).abs() < 1e-7, "{format}, element {at}");
        }
    }
}
