//! Rounding to each type that hipc writes. The blocks are decoded by `reference.rs`, and every cost is summed here in f64.

use hipc_arch::{GgmlType, Moments, Objective};

use crate::reference::ggml;
use crate::write::kind;

const WIDTH: usize = 512;
const ROWS: usize = 8;

fn block_types() -> impl Iterator<Item = GgmlType> {
    GgmlType::all().filter(|kind| kind.group().is_some())
}

/// Nearly normal, with a variance of 1.
fn normals(random: &mut fastrand::Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| (0..12).map(|_| random.f32()).sum::<f32>() - 6.0).collect()
}

fn rounded(to: GgmlType, rows: &[f32], moments: Option<&Moments>) -> Vec<f64> {
    let objective = moments.map(|moments| Objective::new(moments, to.group().unwrap(), 1.0).unwrap());
    let (name, _, weights, bytes) = kind(to.name());
    let stored = to.round(rows, WIDTH, objective.as_ref());
    assert_eq!(stored.len(), rows.len() / weights * bytes);
    stored.chunks(bytes).flat_map(|block| (0..weights).map(move |i| ggml(name, block, i))).collect()
}

/// Vectors that lie near a space of few dimensions, as a model's do.
fn correlated(random: &mut fastrand::Rng, basis: &[f32], count: usize) -> Vec<f32> {
    let mut vectors = normals(random, count * WIDTH);
    for vector in vectors.chunks_mut(WIDTH) {
        for (direction, along) in basis.chunks(WIDTH).zip(normals(random, basis.len() / WIDTH)) {
            vector.iter_mut().zip(direction).for_each(|(value, direction)| *value += along * direction);
        }
    }
    vectors
}

/// The squared distance between the products of `rows` with `originals`, and those of `found` with `inputs`.
fn product_error(rows: &[f32], originals: &[f32], found: &[f64], inputs: &[f32]) -> f64 {
    let mut total = 0.0;
    for (original, input) in originals.chunks(WIDTH).zip(inputs.chunks(WIDTH)) {
        for (row, found) in rows.chunks(WIDTH).zip(found.chunks(WIDTH)) {
            let terms =
                (0..WIDTH).map(|at| f64::from(row[at]) * f64::from(original[at]) - found[at] * f64::from(input[at]));
            total += terms.sum::<f64>().powi(2);
        }
    }
    total
}

fn moments_of(inputs: &[f32]) -> Moments {
    let mut moments = Moments::new(WIDTH);
    inputs.chunks(300 * WIDTH).for_each(|batch| moments.add(batch));
    moments
}

/// The limits are the least mean squared errors of a uniform grid on a normal variable, with one scale for all (Max, 1960).
/// A scale for each group does better.
#[test]
fn each_type_leaves_less_error_than_the_best_fixed_grid_of_its_width() {
    let rows = normals(&mut fastrand::Rng::with_seed(1), ROWS * WIDTH);
    assert_eq!(block_types().count(), 12);
    for to in block_types() {
        let limit = match to.name().trim_start_matches('I').as_bytes()[1] {
            b'2' => 0.1188,
            b'3' => 0.03744,
            b'4' => 0.01154,
            b'5' => 0.00349,
            b'6' => 0.00104,
            _ => 0.000088,
        };
        let errors =
            rounded(to, &rows, None).into_iter().zip(&rows).map(|(found, &row)| (found - f64::from(row)).powi(2));
        let mean = errors.sum::<f64>() / rows.len() as f64;
        assert!(mean < 0.85 * limit, "{to}: {mean} against {limit}");
    }
}

#[test]
fn a_hessian_lessens_the_error_on_inputs_that_it_has_not_seen() {
    let mut random = fastrand::Rng::with_seed(2);
    let rows = normals(&mut random, ROWS * WIDTH);
    let basis = normals(&mut random, 16 * WIDTH);
    let moments = moments_of(&correlated(&mut random, &basis, 4096));
    let others = correlated(&mut random, &basis, 64);
    for to in block_types() {
        let [plain, compensated] =
            [None, Some(&moments)].map(|moments| product_error(&rows, &others, &rounded(to, &rows, moments), &others));
        assert!(compensated < 0.3 * plain, "{to}: {compensated} against {plain}");
    }
}

#[test]
fn rows_make_up_for_inputs_that_have_drifted() {
    let mut random = fastrand::Rng::with_seed(3);
    let rows = normals(&mut random, ROWS * WIDTH);
    let basis = normals(&mut random, 4 * WIDTH);
    // Each input has taken in a tenth of its neighbour.
    let drifted =
        |originals: &[f32]| Vec::from_iter((0..originals.len()).map(|at| originals[at] + 0.1 * originals[at ^ 1]));
    let originals = correlated(&mut random, &basis, 4096);
    let others = correlated(&mut random, &basis, 64);
    let to = GgmlType::named("Q6_K").unwrap();
    let error_with =
        |moments: &Moments| product_error(&rows, &others, &rounded(to, &rows, Some(moments)), &drifted(&others));
    let mut moments = moments_of(&drifted(&originals));
    let unaware = error_with(&moments);
    moments.add_drift(&drifted(&originals), &originals);
    let aware = error_with(&moments);
    assert!(aware < 0.2 * unaware, "{aware} against {unaware}");
}

#[test]
fn a_hessian_of_few_vectors_or_none_is_hardly_worse_than_plain_rounding() {
    let mut random = fastrand::Rng::with_seed(4);
    let rows = normals(&mut random, ROWS * WIDTH);
    let others = normals(&mut random, 256 * WIDTH);
    let to = GgmlType::named("Q4_0").unwrap();
    let plain = product_error(&rows, &others, &rounded(to, &rows, None), &others);
    for vectors in [0, 1, 5, 60] {
        let moments = moments_of(&normals(&mut random, vectors * WIDTH));
        let error = product_error(&rows, &others, &rounded(to, &rows, Some(&moments)), &others);
        assert!(error < 1.35 * plain, "{vectors} vectors: {error} against {plain}");
    }
}

#[test]
fn zeros_and_constants_survive_and_no_finite_weight_becomes_infinite() {
    let moments = moments_of(&normals(&mut fastrand::Rng::with_seed(5), 600 * WIDTH));
    for to in block_types() {
        for moments in [None, Some(&moments)] {
            for constant in [0.0, 0.25, -3.0] {
                let found = rounded(to, &[constant; WIDTH], moments);
                let is_near = |value: &f64| (value - f64::from(constant)).abs() <= 0.1 * f64::from(constant).abs();
                assert!(found.iter().all(is_near), "{to} makes {constant} into {:?}", &found[..4]);
            }
            for extreme in [1e-30, 1e30] {
                let row = Vec::from_iter((0..WIDTH).map(|at| extreme * (at % 7) as f32 - extreme));
                assert!(rounded(to, &row, moments).iter().all(|value| value.is_finite()), "{to} at {extreme}");
            }
        }
    }
}
