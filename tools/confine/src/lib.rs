//! Runs work of unknown cost within limits on its time and memory.
//!
//! A template, a tokenizer or a schema compiler cannot be interrupted, and a thread cannot be killed. So the work runs in a
//! forked copy of this process, which has all its data, and only the result comes back.
//!
//! The copy has one thread. The work must therefore need no other, nor a lock that another thread may hold as the copy is
//! made. The allocator's locks are safe.

mod child;

use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// How often the caller is asked whether it still wants the result.
const ASK_EVERY: Duration = Duration::from_millis(20);
/// Work that waits uses no CPU time. This ends it all the same.
const LONGEST_WAIT: Duration = Duration::from_secs(120);

/// What some work may use.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub cpu: Duration,
    /// Beyond what the process has already.
    pub bytes: u64,
}

/// Work that has ended within its limits.
#[derive(Debug, Serialize, serde::Deserialize)]
pub struct Done<T> {
    pub value: T,
    pub cpu: Duration,
}

/// Why work has given no result.
#[derive(Debug, thiserror::Error)]
pub enum Stopped {
    #[error("it takes more CPU time than it may")]
    Time,
    #[error("it needs more memory than it may have")]
    Memory,
    #[error("its result is no longer wanted")]
    Unwanted,
    /// It has panicked, or the system would not run it.
    #[error("the process that does it has failed: {0}")]
    Failed(String),
}

impl From<io::Error> for Stopped {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl Limits {
    /// Why work has stopped, with the limit that it has met.
    pub fn explain(self, stopped: &Stopped) -> String {
        match stopped {
            Stopped::Time => format!("it takes more than {} s of CPU time", self.cpu.as_secs_f32()),
            Stopped::Memory => format!("it needs more than {} MiB of memory", self.bytes >> 20),
            other => other.to_string(),
        }
    }
}

/// The CPU time that the calling thread has used.
pub fn thread_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`, and is given a place for one.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Runs `work` until it ends, passes a limit, or `is_wanted` says no. What it changes is lost. Work that is confined
/// already keeps the limits that it has.
pub fn run<T: Serialize + DeserializeOwned>(
    limits: Limits,
    is_wanted: &dyn Fn() -> bool,
    work: impl FnOnce() -> T,
) -> Result<Done<T>, Stopped> {
    let timed = || {
        let started = thread_time();
        let value = work();
        Done { value, cpu: thread_time() - started }
    };
    if child::is_this_process() {
        return Ok(timed());
    }
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(ASK_EVERY))?;
    // SAFETY: the copy runs only `child::run`, which never returns, and the work keeps to this module's rule on locks.
    let child = match unsafe { libc::fork() } {
        -1 => return Err(io::Error::last_os_error().into()),
        0 => child::run(limits, theirs, timed),
        id => Child(id),
    };
    drop(theirs);
    match receive(ours, is_wanted) {
        Ok(bytes) => {
            let ending = child.wait();
            serde_json::from_slice(&bytes).map_err(|_| ending)
        }
        Err(stopped) => {
            child.kill();
            Err(stopped)
        }
    }
}

/// All that the copy sends before it ends.
fn receive(mut socket: UnixStream, is_wanted: &dyn Fn() -> bool) -> Result<Vec<u8>, Stopped> {
    let started = Instant::now();
    let mut bytes = Vec::new();
    loop {
        match socket.read_to_end(&mut bytes) {
            Ok(_) => return Ok(bytes),
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
            Err(_) if !is_wanted() => return Err(Stopped::Unwanted),
            Err(_) if started.elapsed() > LONGEST_WAIT => return Err(Stopped::Time),
            Err(_) => {}
        }
    }
}

/// A copy that has not been waited for.
struct Child(libc::pid_t);

impl Child {
    /// Gives the reason for its end, should it have sent no result.
    fn wait(self) -> Stopped {
        let mut status = 0;
        // SAFETY: the call writes one `int`, and is given a place for one.
        while unsafe { libc::waitpid(self.0, &mut status, 0) } == -1 {
            let error = io::Error::last_os_error();
            if error.kind() != ErrorKind::Interrupted {
                return error.into();
            }
        }
        match libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status)) {
            Some(libc::SIGPROF) => Stopped::Time,
            // Rust aborts when an allocation fails, or its stack is used up.
            Some(libc::SIGABRT) => Stopped::Memory,
            Some(signal) => Stopped::Failed(format!("it was ended by signal {signal}")),
            None => Stopped::Failed("it gave no result".into()),
        }
    }

    fn kill(self) {
        // SAFETY: the call takes no pointer, and the id is still this child's, since nothing has waited for it.
        unsafe { libc::kill(self.0, libc::SIGKILL) };
        self.wait();
    }
}
