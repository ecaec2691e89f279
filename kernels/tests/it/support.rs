//! Runs one launch.

use hipc_ir::table::{Header, Row, Table};
use hipc_ir::tape::{Access, Domain, Kernel, Param, Type, Work};
use hipc_kernels::cpu::{Call, Isa, Prepared, Threads};

/// Takes the tasks of so many threads in turn, the last first.
pub struct Backwards(pub usize);

impl Threads for Backwards {
    fn count(&self) -> usize {
        self.0
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        (0..tasks).rev().for_each(task);
    }
}

/// Gives the output, which is f32 and comes after the inputs. `pages` is the page table of every row.
///
/// # Safety
/// The work, its buffers and the pages are such as a verified tape would have.
pub unsafe fn launch(
    (isa, threads): (Isa, usize),
    work: Work,
    inputs: &[(Type, &[u8])],
    output: Type,
    rows: &[Row],
    pages: &[u32],
) -> Vec<f32> {
    let mut table = Header { rows: rows.len() as u32, ..Header::default() }.words().to_vec();
    table.extend(rows.iter().flat_map(|&row| Row { pages: Table::row_offset(rows.len()) as u32, ..row }.words()));
    table.extend(pages);
    let reads = inputs.iter().map(|&(ty, _)| Param { ty, access: Access::Read });
    let params = reads.chain([Param { ty: output, access: Access::Write }]).collect();
    let kernel = Kernel { work, params, domain: Domain::All, rows: rows.len() };
    let mut result = vec![f32::NAN; rows.len() * output.row_bytes().unwrap() as usize / 4];
    assert!(inputs.iter().all(|input| input.1.as_ptr().cast::<u32>().is_aligned()));
    let args =
        Vec::from_iter(inputs.iter().map(|input| input.1.as_ptr().cast_mut()).chain([result.as_mut_ptr().cast()]));
    let look_up = &|_, _, _: &mut [f32]| unreachable!("no test has a table");
    // SAFETY: the caller vouches for the inputs, and the output has every row.
    unsafe {
        Prepared::new(&kernel).run(&Call {
            args: &args,
            table: Table(&table),
            look_up,
            threads: &Backwards(threads),
            isa,
        })
    };
    result
}

pub fn noise(random: &mut fastrand::Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}

pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// The relative L2 distance.
pub fn distance(found: &[f32], expected: &[f64]) -> f64 {
    assert_eq!(found.len(), expected.len());
    let squares = found.iter().zip(expected).map(|(&found, expected)| (f64::from(found) - expected).powi(2));
    (squares.sum::<f64>() / expected.iter().map(|value| value * value).sum::<f64>()).sqrt()
}
