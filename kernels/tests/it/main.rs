//! The CPU kernels on every instruction set that is present, against f64. These need nothing but the kernels, so they
//! are quick to build for another processor.

mod attend;
mod matmul;
mod support;
