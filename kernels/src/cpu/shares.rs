//! Cuts a line of work into tasks that start large and end small.
//!
//! Each task restarts the prefetch, so there should be few. But a thread that runs out of tasks waits for the others' last
//! ones, so those should be short. So tasks come in *waves* of one for every thread, and each wave but the last takes half of
//! what is left.

use std::ops::Range;

/// With so many, a thread's last task is a sixty-fourth of its work.
const MOST_WAVES: usize = 7;

/// The tasks of one launch.
pub(super) struct Shares {
    length: usize,
    threads: usize,
    waves: usize,
}

impl Shares {
    /// For a line of this `length`. No task but those of a single wave is less than a `pieces`-th of it.
    pub fn new(length: usize, threads: usize, pieces: usize) -> Self {
        let waves = 1 + (pieces / threads).max(1).ilog2() as usize;
        Self { length, threads, waves: if threads == 1 { 1 } else { waves.min(MOST_WAVES) } }
    }

    pub fn count(&self) -> usize {
        if self.length == 0 { 0 } else { self.waves * self.threads }
    }

    pub fn nth(&self, task: usize) -> Range<usize> {
        let wave = task / self.threads;
        let left_before = |wave: usize| if wave == self.waves { 0 } else { self.length >> wave };
        let start = self.length - left_before(wave);
        let length = left_before(wave) - left_before(wave + 1);
        let place = task % self.threads;
        start + place * length / self.threads..start + (place + 1) * length / self.threads
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_the_line_once_and_shrink() {
        let random = &mut fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let length = random.usize(..5000);
            let shares = Shares::new(length, random.usize(1..20), random.usize(..3000));
            let all = Vec::from_iter((0..shares.count()).map(|task| shares.nth(task)));
            assert!(all.iter().cloned().flatten().eq(0..length));
            assert!(all.is_sorted_by(|earlier, later| later.len() <= earlier.len() + 1));
        }
    }
}
