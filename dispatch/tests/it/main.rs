//! The executors against the reference, against f64, and against themselves.

mod formats;
mod fusion;
mod numerics;
mod rows;
mod sampling;
mod shadow;
mod state;
mod support;
mod tapes;
