//! The executors against the reference, against f64, and against themselves.

mod abridge;
mod attention;
mod cpu_bits;
mod disk;
mod formats;
mod forms;
mod fusion;
mod kv;
mod long_attention;
mod mixed;
mod numerics;
mod offload;
mod pictures;
mod precision;
mod rows;
mod sampling;
mod scheduler;
mod self_check;
mod shadow;
mod speculation;
mod state;
mod support;
mod tapes;
mod tune;
mod workload;
