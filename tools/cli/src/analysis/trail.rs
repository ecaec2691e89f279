//! A dump's trail: the last token's part of every result that the other engine computed, with no names.
//!
//! A value of ours that is among them is right. That clears the calls between two named values, up to the one at fault.

use anyhow::Result;
use hipc_dispatch::noise::Distance;

use super::dump::TRAIL;
use super::tensor_file::Reader;

/// The trail of one dump. Its rows stay in the file until their width is asked for.
#[derive(Clone, Copy)]
pub struct Trail<'a>(&'a Reader);

/// Engines lay heads and experts out in other orders, so rows are compared with their elements sorted.
pub fn sorted(row: &[f32]) -> Vec<f32> {
    let mut sorted = row.to_vec();
    sorted.sort_by(f32::total_cmp);
    sorted
}

impl<'a> Trail<'a> {
    pub fn of(dump: &'a Reader) -> Option<Self> {
        dump.header.tensors().keys().any(|name| name.starts_with(TRAIL)).then_some(Self(dump))
    }

    /// Whether it has a row whose error from this one is at most `limit`.
    pub fn has(self, row: &[f32], limit: f64) -> Result<bool> {
        let name = format!("{TRAIL}{}", row.len());
        if row.is_empty() || self.0.header.info(&name).is_none() {
            return Ok(false);
        }
        let own = sorted(row);
        let all = self.0.floats(&name, 0..self.0.elements(&name)?)?;
        Ok(all.chunks_exact(row.len()).any(|theirs| Distance::new(&own, &sorted(theirs)).error(0.0) <= limit))
    }
}
