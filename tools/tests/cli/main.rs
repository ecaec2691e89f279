//! The `hipc` command, as a user meets it.

mod adapters;
mod authoring;
mod bad_checkpoints;
mod bad_programs;
mod bad_requests;
mod bench;
mod calibrate;
mod cases;
mod check;
mod diff;
mod drafts;
mod embed;
mod eval;
mod families;
mod generation;
mod golden;
#[cfg(feature = "hub")]
mod hub;
mod images;
mod inputs;
mod install;
mod kernel_cache;
mod library;
mod logits;
mod output_file;
mod profile;
mod programs;
mod project;
mod quantize;
mod real_files;
mod regimes;
mod released;
mod seeded;
#[cfg(feature = "server")]
mod serve;
#[cfg(feature = "server")]
mod serve_limits;
#[cfg(feature = "server")]
mod serve_restart;
#[cfg(feature = "server")]
mod server;
mod several_gpus;
mod speculation;
mod spelt;
mod support;
mod tape;
mod tape_diff;
mod text;
mod tune;
mod unread;
mod verdict;
#[allow(dead_code, reason = "the tests of `hipc-arch` use the rest")]
#[path = "../../../arch/tests/it/write.rs"]
mod write;
