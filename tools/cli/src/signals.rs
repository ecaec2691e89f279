//! What the command does before a signal ends it.

use std::ffi::{c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::{SIGBUS, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

/// Whether Ctrl-C is only noted, and whether one has been.
static IS_CAUGHT: AtomicBool = AtomicBool::new(false);
static HAS_COME: AtomicBool = AtomicBool::new(false);

static LAST_ACT: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();

/// Has one more thing done before a signal ends the process.
pub fn before_dying(act: impl Fn() + Send + Sync + 'static) {
    _ = LAST_ACT.set(Box::new(act));
}

/// From now on Ctrl-C does not end the process, and [`take_interrupt`] tells of it.
pub fn catch_interrupts() {
    IS_CAUGHT.store(true, Relaxed);
}

/// Whether Ctrl-C has been pressed since the last call.
pub fn take_interrupt() -> bool {
    HAS_COME.swap(false, Relaxed)
}

/// Runs work that installs its own handler for Ctrl-C, as a line editor does, and puts the present one back.
pub fn keeping_the_interrupt_handler<T>(work: impl FnOnce() -> T) -> T {
    let present = action_of(SIGINT);
    let result = work();
    // SAFETY: the action is the one that was in force a moment ago.
    unsafe { libc::sigaction(SIGINT, &present, std::ptr::null_mut()) };
    result
}

fn action_of(signal: c_int) -> libc::sigaction {
    // SAFETY: zeroes are a valid `sigaction`, and with no new action the call only fills in the present one.
    unsafe {
        let mut present: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut present);
        present
    }
}

/// Whether the parent has asked for a signal to be ignored, as `nohup` does.
fn is_ignored(signal: c_int) -> bool {
    action_of(signal).sa_sigaction == libc::SIG_IGN
}

/// Has Ctrl-C and its like remove the temporary files. The process then dies of the signal, as it would have.
pub fn clean_up_when_interrupted() {
    let wanted = [SIGINT, SIGTERM, SIGHUP, SIGQUIT].into_iter().filter(|&signal| !is_ignored(signal));
    let Ok(mut signals) = Signals::new(wanted) else { return };
    std::thread::spawn(move || {
        for signal in &mut signals {
            if signal == SIGINT && IS_CAUGHT.load(Relaxed) {
                HAS_COME.store(true, Relaxed);
                continue;
            }
            hipc_files::remove_temporaries();
            if let Some(last_act) = LAST_ACT.get() {
                last_act();
            }
            _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    });
}

/// Reading a mapped file that has been cut short is a bus error. This turns it into an error that names the file.
pub fn explain_bus_errors() {
    // SAFETY: the handler has the signature that `SA_SIGINFO` asks for, and neither waits nor allocates.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(SIGBUS, &action, std::ptr::null_mut());
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    const CAUSE: &[u8] = b": it was cut short, or became unreadable, while the model was in use\n";
    // SAFETY: the kernel gives a valid `info`, which has an address for this signal.
    let address = unsafe { (*info).si_addr() }.addr();
    hipc_arch::with_file_at(address, |path| {
        for part in [b"error: ", path.as_os_str().as_bytes(), CAUSE] {
            // SAFETY: the pointer and the length are those of one slice.
            unsafe { libc::write(libc::STDERR_FILENO, part.as_ptr().cast(), part.len()) };
        }
        signal_hook::low_level::exit(1);
    });
    _ = signal_hook::low_level::emulate_default_handler(signal);
}
