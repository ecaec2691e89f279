//! How a slow load tells its caller what it is doing.

use std::sync::Arc;

use hipc_dispatch::{Portion, Stage};

/// What a load is busy with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity<'a> {
    /// It counts the bytes of this file.
    Downloading(&'a str),
    Engine(Stage),
}

/// Is told how far each activity has come, perhaps from several threads.
pub type Progress = Arc<dyn Fn(Activity, Portion) + Send + Sync>;
