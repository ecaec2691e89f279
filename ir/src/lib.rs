//! hipc's compiler: a program's text becomes a graph, and the graph becomes verified tapes.
//!
//! It knows nothing of files, devices or models.

pub mod diagnostic;
pub mod drafter;
pub mod expand;
pub mod format;
pub mod graph;
mod id;
pub mod limits;
pub mod lower;
pub mod op;
pub mod syntax;
pub mod table;
pub mod tape;

pub use id::{BufferId, CacheId, KernelId, NodeId, SiteId, StateId, TensorId};
