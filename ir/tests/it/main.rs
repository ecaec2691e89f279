//! The compiler, from a program's text to a verified tape.

mod backends;
mod common;
mod diagnostics;
mod encoders;
mod expressions;
mod forms;
mod fusion;
mod graph_text;
mod hash;
mod limits;
mod mutation;
mod own_names;
mod ranks;
mod variants;
mod verifier;
