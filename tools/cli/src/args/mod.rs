//! The arguments that commands share. Each becomes a typed option of the runtime.

mod device;
mod draft;
mod model;
mod name;
pub mod sampling;
mod tower;
mod values;

pub use device::{DEVICES, DeviceArgs, LoweringArgs, SelfCheckArgs};
pub use draft::DraftArgs;
pub use model::{BindArgs, ModelArgs, RandomArgs};
pub use name::{ModelName, names_weights};
pub use tower::TowerArgs;
#[cfg(feature = "server")]
pub use values::gigabytes;
pub use values::{TokenList, between, count};
