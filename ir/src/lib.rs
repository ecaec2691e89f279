//! hipc's compiler: a program's text becomes a graph, and the graph becomes verified tapes.
//!
//! It knows nothing of files, models or any vendor's devices. Each module uses only those in the lines above its own:
//!
//! 1. `id`, [`limits`], [`diagnostic`], [`encoder`], [`op`], [`table`], [`backend`], `builtin`, `fault`
//! 2. `contract`, [`mod@format`], `types`, `value`
//! 3. [`primitive`]: one module for each primitive
//! 4. [`syntax`], [`graph`]
//! 5. [`expand`], [`tape`]
//! 6. [`lower`]

pub mod backend;
mod builtin;
mod contract;
pub mod diagnostic;
pub mod encoder;
pub mod expand;
mod fault;
pub mod format;
pub mod graph;
mod id;
pub mod limits;
pub mod lower;
pub mod op;
pub mod primitive;
pub mod syntax;
pub mod table;
pub mod tape;
mod types;
mod value;

pub use id::{BufferId, CacheId, DeviceId, KernelId, NodeId, SiteId, StateId, TensorId};
