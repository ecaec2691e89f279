//! Whether generation advances.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::locked;

/// A batch is stuck once it has taken this long, and also so many times as long as any that has ended.
const STUCK_AFTER: Duration = Duration::from_secs(60);
const TIMES_THE_LONGEST: u32 = 4;

/// What the engine's thread has last said of itself.
#[derive(Default)]
pub struct Health(Mutex<Pulse>);

/// The engine's batches so far.
#[derive(Default)]
struct Pulse {
    /// When the one that is running began.
    started: Option<Instant>,
    longest: Duration,
    /// Whether the last one has failed as a whole.
    has_failed: bool,
}

impl Pulse {
    fn trouble(&self, now: Instant) -> Option<String> {
        let running = self.started.map_or(Duration::ZERO, |started| now - started);
        if running > STUCK_AFTER.max(TIMES_THE_LONGEST * self.longest) {
            return Some(format!("a batch has been running for {} seconds", running.as_secs()));
        }
        self.has_failed.then(|| "the last batch has failed; the server's log says why".into())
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
        pulse.has_failed = has_failed;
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
            let pulse = Pulse { started: Some(start), longest: Duration::from_secs(longest), has_failed: false };
            pulse.trouble(start + Duration::from_secs(running)).is_some()
        };
        assert_eq!(
            [is_stuck(0, 59), is_stuck(0, 61), is_stuck(50, 199), is_stuck(50, 201)],
            [false, true, false, true]
        );
        assert_eq!(Pulse::default().trouble(start + Duration::from_secs(9999)), None);
    }
}
