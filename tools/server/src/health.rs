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

/// Whether the engine can run another batch.
#[derive(Default, PartialEq)]
enum Condition {
    #[default]
    Sound,
    /// All batches will fail until the model is loaded again.
    GivenUp,
    /// It has given up, and then could not be loaded again.
    Lost,
}

/// The engine's batches so far.
#[derive(Default)]
struct Pulse {
    /// When the one that is running began.
    started: Option<Instant>,
    longest: Duration,
    /// When the last one failed as a whole, if it did.
    failed: Option<Instant>,
    condition: Condition,
}

impl Pulse {
    fn trouble(&self, now: Instant) -> Option<String> {
        if self.condition == Condition::Lost {
            return Some("a model has failed, and could not be loaded again".into());
        }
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

    pub fn give_up(&self) {
        locked(&self.0).condition = Condition::GivenUp;
    }

    pub fn has_given_up(&self) -> bool {
        locked(&self.0).condition != Condition::Sound
    }

    /// A model that has never run is no trouble, even if it cannot be loaded.
    pub fn end_load(&self, has_failed: bool) {
        let mut pulse = locked(&self.0);
        let is_lost = has_failed && pulse.condition != Condition::Sound;
        pulse.condition = if is_lost { Condition::Lost } else { Condition::Sound };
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
    fn a_model_that_has_given_up_is_trouble_for_as_long_as_it_cannot_be_loaded() {
        let health = Health::default();
        health.end_load(true);
        assert_eq!(health.trouble(), None);
        health.give_up();
        health.end_load(true);
        assert!(locked(&health.0).trouble(Instant::now() + 10 * FAILURE_LASTS).is_some());
        health.end_load(false);
        assert!(health.trouble().is_none() && !health.has_given_up());
    }

    #[test]
    fn a_failure_counts_for_a_minute() {
        let start = Instant::now();
        let pulse = Pulse { failed: Some(start), ..Pulse::default() };
        assert_eq!([59, 61].map(|later| pulse.trouble(start + Duration::from_secs(later)).is_some()), [true, false]);
    }
}
