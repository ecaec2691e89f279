pub mod bench;
pub mod check;
pub mod logits;
pub mod programs;
pub mod run;
pub mod tape;
