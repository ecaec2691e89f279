//! Lets the threads of a process capture graphs side by side.

use std::sync::{Condvar, Mutex, PoisonError};

/// Keeps captures apart from the calls that wait for a whole GPU, which would spoil a capture on any thread. It counts captures
/// up and those calls down. Several of one kind must be able to run at once, since one rank's may wait for another's.
static UNDER_WAY: Mutex<isize> = Mutex::new(0);
static ONE_HAS_ENDED: Condvar = Condvar::new();

/// One capture or one such call, while it is under way.
struct Turn(isize);

impl Turn {
    fn take(side: isize) -> Self {
        let count = UNDER_WAY.lock().unwrap_or_else(PoisonError::into_inner);
        let count = ONE_HAS_ENDED.wait_while(count, |count| count.signum() == -side);
        *count.unwrap_or_else(PoisonError::into_inner) += side;
        Self(side)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *UNDER_WAY.lock().unwrap_or_else(PoisonError::into_inner) -= self.0;
        ONE_HAS_ENDED.notify_all();
    }
}

pub(super) fn while_capturing<T>(capture: impl FnOnce() -> T) -> T {
    let _turn = Turn::take(1);
    capture()
}

/// Makes a call that may wait for a whole GPU, at a time when no thread is capturing.
pub(super) fn between_captures<T>(call: impl FnOnce() -> T) -> T {
    let _turn = Turn::take(-1);
    call()
}
