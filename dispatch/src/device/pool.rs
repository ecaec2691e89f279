//! Threads for launches that last microseconds. A worker spins between jobs, and sleeps when none comes.
//!
//! The caller works too, and waits only for tasks that have been claimed. A worker that the system has not scheduled
//! therefore delays nothing.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use hipc_kernels::cpu::Threads;

/// Longer than the gap between two tokens, and short enough that an idle process is soon asleep.
const AWAKE: Duration = Duration::from_millis(2);
/// Spins between two offers of the core to another thread.
const SPINS: usize = 256;

/// A launch's work, as a function of a task's number. Its lifetime is erased, so that workers can be shown it.
type Job = *const (dyn Fn(usize) + Sync);

/// What the caller and the workers have in common.
#[derive(Default)]
struct Shared {
    /// The count of tasks in the high half, and the next unclaimed one in the low half.
    claims: AtomicU64,
    /// The job's tasks that have not ended, whether they are claimed or not.
    unfinished: AtomicUsize,
    job: UnsafeCell<Option<Job>>,
    /// Workers that are parked, or about to be.
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    closing: AtomicBool,
}

// SAFETY: `job` is written only while no task is claimed, read only while one is, and points to a `Sync` closure.
unsafe impl Sync for Shared {}
// SAFETY: as above.
unsafe impl Send for Shared {}

impl Shared {
    fn has_tasks(claims: u64) -> bool {
        (claims as u32) < (claims >> 32) as u32
    }

    /// Takes the next task's number, if any is left.
    fn claim(&self) -> Option<usize> {
        let take_one = |claims: u64| Self::has_tasks(claims).then_some(claims + 1);
        let before = self.claims.fetch_update(Acquire, Acquire, take_one).ok()?;
        Some(before as u32 as usize)
    }

    /// Runs tasks until none is left to claim, and says whether there was one.
    fn work(&self) -> bool {
        let mut worked = false;
        while let Some(task) = self.claim() {
            // SAFETY: the job was stored before its claims, and `run` keeps it alive until this task has finished.
            let job = unsafe { (*self.job.get()).map(|job| &*job) };
            if let Some(job) = job
                && catch_unwind(AssertUnwindSafe(|| job(task))).is_err()
            {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.fetch_sub(1, Release);
            worked = true;
        }
        worked
    }

    /// A worker's whole life.
    fn serve(&self) {
        let mut idle_since = Instant::now();
        while !self.closing.load(Acquire) {
            if self.spin_for_work() {
                idle_since = Instant::now();
            } else if idle_since.elapsed() < AWAKE {
                thread::yield_now();
            } else {
                self.sleep();
                idle_since = Instant::now();
            }
        }
    }

    /// Spins for a while, runs the tasks that come, and says whether any did.
    fn spin_for_work(&self) -> bool {
        for _ in 0..SPINS {
            std::hint::spin_loop();
            if self.work() {
                return true;
            }
        }
        false
    }

    /// Parks a worker until it is woken. It counts itself as a sleeper before its last look for tasks, so either it sees
    /// a new job or the caller sees it.
    fn sleep(&self) {
        self.sleepers.fetch_add(1, SeqCst);
        if !Self::has_tasks(self.claims.load(SeqCst)) {
            thread::park();
        }
        self.sleepers.fetch_sub(1, SeqCst);
    }

    /// Spins until the tasks that workers have claimed have ended.
    fn wait_until_finished(&self) {
        let mut spins: usize = 0;
        while self.unfinished.load(Acquire) > 0 {
            spins += 1;
            if spins.is_multiple_of(SPINS) {
                thread::yield_now();
            } else {
                std::hint::spin_loop();
            }
        }
    }
}

/// The worker threads of the CPU back end.
pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// The threads that were asked for, and that launches are cut up for.
    count: usize,
    /// One job at a time.
    turn: Mutex<()>,
}

impl Pool {
    /// Starts no more threads than the process's cores and quota can run, since the others would spin on their time.
    /// It starts fewer still if the system refuses some.
    pub fn new(threads: usize) -> Self {
        let shared = Arc::new(Shared::default());
        let mut workers = Vec::new();
        // The caller is the first thread.
        for _ in 1..threads.min(num_cpus::get()) {
            let shared = shared.clone();
            let spawned = thread::Builder::new().name("hipc".into()).spawn(move || shared.serve());
            let Ok(worker) = spawned else { break };
            workers.push(worker);
        }
        Self { workers, shared, count: threads.max(1), turn: Mutex::new(()) }
    }

    fn wake(&self) {
        for worker in &self.workers {
            worker.thread().unpark();
        }
    }
}

impl Threads for Pool {
    fn count(&self) -> usize {
        self.count
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        if tasks <= 1 || self.workers.is_empty() {
            (0..tasks).for_each(task);
            return;
        }
        let shared = &*self.shared;
        let _turn = self.turn.lock();
        // SAFETY: no task is claimed, so nothing reads the job. Only the borrow's lifetime is erased, and this call
        // outlives every use of it.
        unsafe { *shared.job.get() = Some(std::mem::transmute::<&(dyn Fn(usize) + Sync), Job>(task)) };
        shared.unfinished.store(tasks, Relaxed);
        let count = u32::try_from(tasks).expect("a launch has far fewer tasks");
        shared.claims.store(u64::from(count) << 32, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.wake();
        }
        shared.work();
        shared.wait_until_finished();
        assert!(!shared.panicked.swap(false, Relaxed), "a kernel's task panicked");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, Release);
        self.wake();
        for worker in self.workers.drain(..) {
            _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn every_task_runs_once_even_after_a_panic() {
        let pool = Pool::new(64);
        assert!(pool.workers.len() < num_cpus::get());
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(9, &|task| assert_ne!(task, 4)))).is_err());
        for tasks in 0..200 {
            let counts = Vec::from_iter((0..tasks).map(|_| AtomicUsize::new(0)));
            pool.run(tasks, &|task| _ = counts[task].fetch_add(1, Relaxed));
            assert!(counts.iter().all(|count| count.load(Relaxed) == 1), "{tasks} tasks");
        }
    }

    #[test]
    fn idle_workers_sleep_and_all_wake_for_the_next_job() {
        let pool = Pool::new(4);
        for _ in 0..3 {
            let asleep = (0..60_000).any(|_| {
                thread::sleep(Duration::from_millis(1));
                pool.shared.sleepers.load(SeqCst) == pool.workers.len()
            });
            assert!(asleep);
            // No task ends until every thread has one.
            let everyone = Barrier::new(pool.workers.len() + 1);
            pool.run(pool.workers.len() + 1, &|_| _ = everyone.wait());
        }
    }
}
