//! Uploads for which the host does not wait. From ordinary memory, the driver may first wait for all earlier work, and a prompt's
//! next chunk could then not start on one card while another runs this one.

use std::collections::VecDeque;
use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream, PinnedHostSlice, result};

use super::Upload;
use super::captures::between_captures;
use crate::Result;

/// Several times the rows of the largest usual batch.
const SLOT_BYTES: usize = 1 << 20;

/// Pinned memory, and the event after the uploads that last read it.
struct Slot {
    bytes: PinnedHostSlice<u8>,
    sent: CudaEvent,
}

/// The pinned memory of one GPU's stream.
#[derive(Default)]
pub(super) struct Postbox {
    /// Oldest first.
    slots: VecDeque<Slot>,
}

impl Postbox {
    pub fn can_take(uploads: &[Upload]) -> bool {
        uploads.iter().map(|upload| upload.bytes.len()).sum::<usize>() <= SLOT_BYTES
    }

    /// It waits only if `most_pending` earlier posts have not yet arrived.
    ///
    /// # Safety
    /// Each upload goes to live memory of the stream's GPU.
    pub unsafe fn post(&mut self, stream: &Arc<CudaStream>, uploads: &[Upload], most_pending: usize) -> Result<()> {
        let context = stream.context();
        let oldest = if self.slots.len() < most_pending { None } else { self.slots.pop_front() };
        let mut slot = match oldest {
            Some(slot) => slot,
            // SAFETY: no byte is sent before it has been written.
            None => Slot { bytes: unsafe { context.alloc_pinned(SLOT_BYTES)? }, sent: context.new_event(None)? },
        };
        slot.sent.synchronize()?;
        let mut free = slot.bytes.as_mut_slice()?;
        for upload in uploads {
            let (own, rest) = free.split_at_mut(upload.bytes.len());
            own.copy_from_slice(upload.bytes);
            // SAFETY: the caller vouches for the target, and the slot stays as it is until its event has come.
            unsafe { result::memcpy_htod_async(upload.to, own, stream.cu_stream())? };
            free = rest;
        }
        slot.sent.record(stream)?;
        self.slots.push_back(slot);
        Ok(())
    }
}

impl Drop for Postbox {
    fn drop(&mut self) {
        for slot in self.slots.drain(..) {
            // A GPU that has failed reads nothing more.
            _ = slot.sent.synchronize();
            between_captures(|| drop(slot));
        }
    }
}
