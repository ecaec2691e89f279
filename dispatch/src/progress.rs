//! What a load tells of itself as it goes.

use crate::Result;

/// What a load is busy with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Bringing the weights onto the device, which counts their bytes.
    Loading,
    /// The self-check, which counts tapes.
    Checking,
    /// Compiling kernels, which counts tapes too.
    Compiling,
}

impl Stage {
    /// Works on each item in turn. The last report says that all are done, even after a failure.
    pub(crate) fn go_through<T>(
        self,
        items: &[T],
        progress: Progress,
        mut work: impl FnMut(&T) -> Result<()>,
    ) -> Result<()> {
        let total = items.len() as u64;
        let outcome = (0..).zip(items).try_for_each(|(done, item)| {
            progress(self, Portion { done, total });
            work(item)
        });
        progress(self, Portion { done: total, total });
        outcome
    }
}

/// How far a stage has come.
#[derive(Clone, Copy, Debug)]
pub struct Portion {
    pub done: u64,
    pub total: u64,
}

/// Is told each stage's portion, perhaps from several threads.
pub type Progress<'a> = &'a (dyn Fn(Stage, Portion) + Sync);
