//! Lets the threads of a process capture graphs side by side.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// The turns of the whole process.
static TURNS: Turns = Turns::new(Duration::from_secs(30));

/// Captures are kept apart from the calls that wait for a whole GPU, which would spoil a capture on any thread. Several of one
/// side must be able to run at once, since one rank's may wait for another's.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Capturing,
    Waiting,
}

/// Gives each side its turn.
struct Turns {
    /// A thread that is stuck inside a library never ends its turn. After so long a wait, that turn no longer counts.
    longest_wait: Duration,
    ledger: Mutex<Ledger>,
    one_has_ended: Condvar,
}

/// The turns that are under way, which are all of one side.
struct Ledger {
    side: Side,
    tickets: Vec<u64>,
    next_ticket: u64,
}

/// One capture or one such call, while it is under way.
struct Turn<'a> {
    turns: &'a Turns,
    ticket: u64,
}

impl Turns {
    const fn new(longest_wait: Duration) -> Self {
        let ledger = Ledger { side: Side::Capturing, tickets: Vec::new(), next_ticket: 0 };
        Self { longest_wait, ledger: Mutex::new(ledger), one_has_ended: Condvar::new() }
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take(&self, side: Side) -> Turn<'_> {
        let is_the_others = |ledger: &mut Ledger| ledger.side != side && !ledger.tickets.is_empty();
        let waited = self.one_has_ended.wait_timeout_while(self.ledger(), self.longest_wait, is_the_others);
        let (mut ledger, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if ledger.side != side {
            ledger.side = side;
            ledger.tickets.clear();
        }
        let ticket = ledger.next_ticket;
        ledger.next_ticket += 1;
        ledger.tickets.push(ticket);
        Turn { turns: self, ticket }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.turns.ledger().tickets.retain(|&ticket| ticket != self.ticket);
        self.turns.one_has_ended.notify_all();
    }
}

pub(super) fn while_capturing<T>(capture: impl FnOnce() -> T) -> T {
    let _turn = TURNS.take(Side::Capturing);
    capture()
}

/// Makes a call that may wait for a whole GPU, at a time when no thread is capturing.
pub(super) fn between_captures<T>(call: impl FnOnce() -> T) -> T {
    let _turn = TURNS.take(Side::Waiting);
    call()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_turn_is_waited_for_once_and_its_late_end_ends_no_other() {
        let turns = Turns::new(Duration::ZERO);
        let stuck = turns.take(Side::Capturing);
        drop(turns.take(Side::Waiting));
        assert!(turns.ledger().tickets.is_empty());

        let later = turns.take(Side::Capturing);
        drop(stuck);
        assert_eq!(turns.ledger().tickets, [later.ticket]);
    }
}
