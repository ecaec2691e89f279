//! The executors against the reference, against f64, and against themselves.

mod formats;
mod fusion;
mod kv;
mod numerics;
mod offload;
mod rows;
mod sampling;
mod scheduler;
mod shadow;
mod speculation;
mod state;
mod support;
mod tapes;
