//! The compiler, from a program's text to a verified tape.

mod common;
mod diagnostics;
mod expressions;
mod fusion;
mod hash;
mod limits;
mod mutation;
mod verifier;
