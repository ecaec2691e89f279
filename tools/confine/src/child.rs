//! What the forked copy does: it limits itself, works, sends the result and ends.

use std::io::{self, BufWriter, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::Serialize;

use crate::Limits;

static IS_CHILD: AtomicBool = AtomicBool::new(false);

pub(crate) fn is_this_process() -> bool {
    IS_CHILD.load(Ordering::Relaxed)
}

pub(crate) fn run<T: Serialize>(limits: Limits, socket: UnixStream, work: impl FnOnce() -> T) -> ! {
    IS_CHILD.store(true, Ordering::Relaxed);
    let sent = catch_unwind(AssertUnwindSafe(|| {
        close_all_but(socket.as_raw_fd());
        limit_time(limits.cpu)?;
        limit_memory(limits.bytes)?;
        let mut out = BufWriter::new(socket);
        serde_json::to_writer(&mut out, &work())?;
        out.flush()
    }));
    // SAFETY: it takes no pointer. Unlike `exit`, it runs none of the original's destructors and flushes none of its files.
    unsafe { libc::_exit(i32::from(!matches!(sent, Ok(Ok(()))))) }
}

/// A connection that the original closes would otherwise stay open, for as long as the copy has it.
fn close_all_but(kept: RawFd) {
    let listed = std::fs::read_dir("/dev/fd").into_iter().flatten().flatten();
    let open = Vec::from_iter(listed.filter_map(|entry| entry.file_name().to_str()?.parse::<RawFd>().ok()));
    for descriptor in open.into_iter().filter(|&descriptor| descriptor != kept) {
        // SAFETY: the owners of these are in other threads, or further up this one's stack, and none runs again.
        unsafe { libc::close(descriptor) };
    }
}

fn checked(result: libc::c_int) -> io::Result<()> {
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Has the kernel end this process with `SIGPROF`, once it has used so much CPU time.
fn limit_time(cpu: Duration) -> io::Result<()> {
    // A time of zero would turn the timer off.
    let cpu = cpu.max(Duration::from_micros(1));
    let once = libc::timeval { tv_sec: 0, tv_usec: 0 };
    let after = libc::timeval { tv_sec: cpu.as_secs() as _, tv_usec: cpu.subsec_micros() as _ };
    // SAFETY: each pointer is null, where the call allows that, or is to a local of the type that the call takes.
    unsafe {
        let mut none_blocked = std::mem::zeroed();
        libc::sigemptyset(&mut none_blocked);
        checked(libc::sigprocmask(libc::SIG_SETMASK, &none_blocked, std::ptr::null_mut()))?;
        libc::signal(libc::SIGPROF, libc::SIG_DFL);
        let timer = libc::itimerval { it_interval: once, it_value: after };
        checked(libc::setitimer(libc::ITIMER_PROF, &timer, std::ptr::null_mut()))
    }
}

/// Lets the address space grow by so many bytes. The abort that follows a refused allocation leaves no core file. Where
/// the system does not say what the process has already, there is no limit.
fn limit_memory(bytes: u64) -> io::Result<()> {
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let Some(pages) = sizes.split(' ').next().and_then(|pages| pages.parse::<u64>().ok()) else { return Ok(()) };
    let mut space = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each pointer is to a local of the type that the call takes.
    unsafe {
        #[cfg(target_os = "linux")]
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        checked(libc::getrlimit(libc::RLIMIT_AS, &mut space))?;
        let present = pages * libc::sysconf(libc::_SC_PAGESIZE) as u64;
        space.rlim_cur = space.rlim_cur.min(present + bytes);
        checked(libc::setrlimit(libc::RLIMIT_AS, &space))
    }
}
