//! Lets the threads of a process capture graphs side by side.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

/// A thread that is stuck inside a library keeps its turn for ever, so no other waits for it longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// Captures are kept apart from the calls that wait for a whole GPU, which would spoil a capture on any thread. Several of one
/// side must be able to run at once, since one rank's may wait for another's.
#[derive(Clone, Copy)]
enum Side {
    Capturing,
    Waiting,
}

/// How many of each side are under way.
static UNDER_WAY: Mutex<[usize; 2]> = Mutex::new([0; 2]);
static ONE_HAS_ENDED: Condvar = Condvar::new();

/// One capture or one such call, while it is under way.
struct Turn(Side);

impl Turn {
    fn take(side: Side, other: Side) -> Self {
        let counts = UNDER_WAY.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = ONE_HAS_ENDED.wait_timeout_while(counts, LONGEST_WAIT, |counts| counts[other as usize] > 0);
        waited.unwrap_or_else(PoisonError::into_inner).0[side as usize] += 1;
        Self(side)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        UNDER_WAY.lock().unwrap_or_else(PoisonError::into_inner)[self.0 as usize] -= 1;
        ONE_HAS_ENDED.notify_all();
    }
}

pub(super) fn while_capturing<T>(capture: impl FnOnce() -> T) -> T {
    let _turn = Turn::take(Side::Capturing, Side::Waiting);
    capture()
}

/// Makes a call that may wait for a whole GPU, at a time when no thread is capturing.
pub(super) fn between_captures<T>(call: impl FnOnce() -> T) -> T {
    let _turn = Turn::take(Side::Waiting, Side::Capturing);
    call()
}
