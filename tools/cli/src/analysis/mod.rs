//! What the tools that prove a result share. They all run the model's own program, and look at it through taps.

pub mod corpus;
pub mod dump;
pub mod hessians;
pub mod imatrix;
pub mod landmarks;
pub mod run;
pub mod stats;
pub mod tensor_file;
pub mod ties;
pub mod trace;
pub mod trail;
pub mod verdict;
