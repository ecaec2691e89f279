//! The CPU kernels on every instruction set that is present, against f64. These need nothing but the kernels, so they
//! are quick to build for another processor.

mod attend;
mod matmul;
mod support;

/// `.ci/arm` reads this list, to be sure of what it tests.
#[test]
fn the_instruction_sets_end_in_the_portable_one() {
    let names = Vec::from_iter(hipc_kernels::cpu::Isa::available().into_iter().map(|isa| isa.name()));
    println!("instruction sets: {}", names.join(" "));
    assert_eq!(names.last(), Some(&"portable"));
}
