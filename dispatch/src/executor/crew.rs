//! A thread for each rank, which owns that rank's executor. The caller gives all of them the same job, and never waits for one
//! without a limit if the job makes ranks wait for each other.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::TapeExecutor;
use crate::device::Team;
use crate::{Error, Portion, Progress, Result, Stage};

/// As much as a main thread has. The emulated GPU and NVRTC need more than a thread's default.
const STACK_BYTES: usize = 8 << 20;

/// Held by the crew whose collectives NCCL is running. Two models' could each take a GPU that the other's wait for.
static NCCL_IN_USE: Mutex<()> = Mutex::new(());

/// Work for one rank's thread, whose executor is absent until a job has made it.
type Job = Box<dyn FnOnce(&mut Option<TapeExecutor>) + Send>;

/// What a job has to work with.
pub(crate) struct Hand<'a> {
    pub rank: usize,
    slot: &'a mut Option<TapeExecutor>,
    /// Only the first rank's is heard.
    pub progress: Progress<'a>,
}

impl Hand<'_> {
    pub fn install(&mut self, executor: TapeExecutor) {
        *self.slot = Some(executor);
    }

    pub fn executor(&mut self) -> &mut TapeExecutor {
        self.slot.as_mut().expect("the first job installs it")
    }
}

/// What a rank sends back while it has a job.
enum Report<T> {
    Progress(Stage, Portion),
    Done { rank: usize, outcome: Result<T> },
}

/// How the ranks stand to each other in a job.
#[derive(Clone, Copy, PartialEq)]
enum Working {
    /// Each ends by itself, and an error leaves the others as they were.
    Apart,
    /// They may wait for each other, so an error or a long silence ends the crew.
    Together,
}

/// The threads of one model's ranks.
pub(crate) struct Crew {
    pub team: Arc<Team>,
    /// What an error calls each rank.
    names: Vec<String>,
    uses_nccl: bool,
    /// Where each thread takes its jobs, or why the crew has been given up. A thread ends when it can get no more.
    jobs: RefCell<std::result::Result<Vec<Sender<Job>>, String>>,
    /// Closes when all threads have dropped their executors.
    ended: Receiver<()>,
}

impl Crew {
    pub fn start(names: Vec<String>, patience: Duration, uses_nccl: bool) -> Result<Self> {
        let (alive, ended) = mpsc::channel();
        let mut jobs = Vec::new();
        for rank in 0..names.len() {
            let (sender, receiver) = mpsc::channel::<Job>();
            let alive = alive.clone();
            let serve = move || {
                let mut executor = None;
                receiver.into_iter().for_each(|job| job(&mut executor));
                drop(executor);
                drop(alive);
            };
            let thread = std::thread::Builder::new().name(format!("rank-{rank}")).stack_size(STACK_BYTES);
            thread.spawn(serve).map_err(|error| Error::Device(format!("cannot start a rank's thread: {error}")))?;
            jobs.push(sender);
        }
        Ok(Self {
            team: Arc::new(Team::new(names.len(), patience)),
            names,
            uses_nccl,
            jobs: RefCell::new(Ok(jobs)),
            ended,
        })
    }

    /// Runs a job that makes no collective on every rank, and gives their results in order.
    pub fn apart<T: Send + 'static>(
        &self,
        progress: Progress,
        job: impl Fn(&mut Hand) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        self.run(self.team.ranks, Working::Apart, progress, job)
    }

    /// The same on the first rank alone.
    pub fn first<T: Send + 'static>(
        &self,
        progress: Progress,
        job: impl Fn(&mut Hand) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        Ok(self.run(1, Working::Apart, progress, job)?.remove(0))
    }

    /// Runs a job in which ranks may wait for each other. After an error, every later job fails.
    pub fn together<T: Send + 'static>(
        &self,
        job: impl Fn(&mut Hand) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let _turn = self.uses_nccl.then(|| NCCL_IN_USE.lock().unwrap_or_else(PoisonError::into_inner));
        self.run(self.team.ranks, Working::Together, &|_, _| {}, job)
    }

    /// Ends the crew for good, and gives the error to report.
    pub fn give_up(&self, cause: String) -> Error {
        self.team.give_up();
        *self.jobs.borrow_mut() = Err(cause.clone());
        Error::Device(cause)
    }

    fn run<T: Send + 'static>(
        &self,
        ranks: usize,
        working: Working,
        progress: Progress,
        job: impl Fn(&mut Hand) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let reports = self.hand_out(ranks, job)?;
        // A rank gives up first, and can say more. This limit is for one that is stuck inside a library.
        let limit = if working == Working::Together { 2 * self.team.patience } else { Duration::MAX };
        let mut outcomes = Vec::from_iter((0..ranks).map(|_| None));
        while let Some(silent) = outcomes.iter().position(Option::is_none) {
            match reports.recv_timeout(limit) {
                Ok(Report::Progress(stage, portion)) => progress(stage, portion),
                Ok(Report::Done { rank, outcome: Err(error) }) if working == Working::Together => {
                    return Err(self.give_up(format!("{}: {error}", self.names[rank])));
                }
                Ok(Report::Done { rank, outcome }) => {
                    outcomes[rank] = Some(outcome.map_err(|error| error.about(&self.names[rank])))
                }
                Err(RecvTimeoutError::Timeout) => {
                    let name = &self.names[silent];
                    return Err(
                        self.give_up(format!("{name} has not answered for {limit:?}, twice --collective-timeout"))
                    );
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(self.give_up(format!("{} has gone", self.names[silent])));
                }
            }
        }
        outcomes.into_iter().flatten().collect()
    }

    fn hand_out<T: Send + 'static>(
        &self,
        ranks: usize,
        job: impl Fn(&mut Hand) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Receiver<Report<T>>> {
        let jobs = self.jobs.borrow();
        let jobs =
            jobs.as_ref().map_err(|cause| Error::Device(format!("load the model again, after this: {cause}")))?;
        let job = Arc::new(job);
        let (reporter, reports) = mpsc::channel();
        for (rank, thread) in jobs.iter().enumerate().take(ranks) {
            let job = job.clone();
            let reporter = reporter.clone();
            // Should the thread have gone, its silence tells.
            _ = thread.send(Box::new(move |slot| {
                let progress = |stage, portion| {
                    if rank == 0 {
                        _ = reporter.send(Report::Progress(stage, portion));
                    }
                };
                let outcome = catch_unwind(AssertUnwindSafe(|| job(&mut Hand { rank, slot, progress: &progress })));
                let outcome =
                    outcome.unwrap_or_else(|_| Err(Error::Device("this is a fault in hipc, please report it".into())));
                // What the job has shared is the caller's alone again by the time that it hears.
                drop(job);
                _ = reporter.send(Report::Done { rank, outcome });
            }));
        }
        Ok(reports)
    }
}

impl Drop for Crew {
    /// The next model may need the memory. But a thread that is stuck must hold nobody up.
    fn drop(&mut self) {
        const AFTER_A_FAILURE: Duration = Duration::from_secs(2);
        *self.jobs.get_mut() = Err(String::new());
        _ = self.ended.recv_timeout(if self.team.has_failed() { AFTER_A_FAILURE } else { self.team.patience });
    }
}
