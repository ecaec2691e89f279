//! Tool calls in the formats of many families: how they are read, and how a chat that has them is written.

mod damage;
mod families;
mod prompts;
mod slips;
