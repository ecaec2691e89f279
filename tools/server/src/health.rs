//! Whether generation advances.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::locked;

/// A batch is stuck once it has taken this long, and also so many times as long as any that has ended.
const STUCK_AFTER: Duration = Duration::from_secs(60);
const TIMES_THE_LONGEST: u32 = 4;
/// How long a failure counts. A router sends nothing to an unhealthy server, so no later batch may come to clear it.
const FAILURE_LASTS: Duration = Duration::from_secs(60);

/// What the engine's thread has last said of itself.
#[derive(Default)]
pub struct Health(Mutex<Pulse>);

/// The engine's batches so far.
#[derive(Default)]
struct Pulse {
    /// When the one that is running began.
    started: Option<Instant>,
    longest: Duration,
    /// When the last one failed as a whole, if it did.
    failed: Option<Instant>,
    /// Whether all will fail until the model is loaded again.
    has_given_up: bool,
}

impl Pulse {
    fn trouble(&self, now: Instant) -> Option<String> {
        let running = self.started.map_or(Duration::ZERO, |started| now - started);
        if running > STUCK_AFTER.max(TIMES_THE_LONGEST * self.longest) {
            return Some(format!("a batch has been running for {} seconds", running.as_secs()));
        }
        let has_failed = self.failed.is_some_and(|failed| now - failed < FAILURE_LASTS);
        has_failed.then(|| "the last batch has failed; the server's log says why".into())
    }
}

impl Health {
    pub fn begin_batch(&self) {
        locked(&self.0).started = Some(Instant::now());
    }

    pub fn end_batch(&self, has_failed: bool) {
        let mut pulse = locked(&self.0);
        let took = pulse.started.take().map_or(Duration::ZERO, |started| started.elapsed());
        pulse.longest = pulse.longest.max(took);
        pulse.failed = has_failed.then(Instant::now);
    }

    pub fn set_given_up(&self, has_given_up: bool) {
        locked(&self.0).has_given_up = has_given_up;
    }

    pub fn has_given_up(&self) -> bool {
        locked(&self.0).has_given_up
    }

    /// Why a request that came now would get no tokens, if it would not.
    pub fn trouble(&self) -> Option<String> {
        locked(&self.0).trouble(Instant::now())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_stuck_after_a_minute_unless_others_have_been_slow_too() {
        let start = Instant::now();
        let is_stuck = |longest: u64, running: u64| {
            let pulse = Pulse { started: Some(start), longest: Duration::from_secs(longest), ..Pulse::default() };
            pulse.trouble(start + Duration::from_secs(running)).is_some()
        };
        assert_eq!(
            [is_stuck(0, 59), is_stuck(0, 61), is_stuck(50, 199), is_stuck(50, 201)],
            [false, true, false, true]
        );
        assert_eq!(Pulse::default().trouble(start + Duration::from_secs(9999)), None);
    }

    #[test]
    fn a_failure_counts_for_a_minute() {
        let start = Instant::now();
        let pulse = Pulse { failed: Some(start), ..Pulse::default() };
        assert_eq!([59, 61].map(|later| pulse.trouble(start + Duration::from_secs(later)).is_some()), [true, false]);
    }
}
