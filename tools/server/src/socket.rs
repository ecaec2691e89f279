//! What the system knows of a socket or a pipe that is neither being read nor written.

use std::os::fd::RawFd;

/// The bytes that have been written and that the peer has yet to take, if the system tells.
pub fn queued_bytes(socket: RawFd) -> Option<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`, and is given a place for one. It changes nothing, whatever the descriptor.
    let result = unsafe { libc::ioctl(socket, libc::TIOCOUTQ, &mut bytes) };
    (result == 0).then_some(bytes as usize)
}

/// Whether the peer has closed its side, even if some of what it sent is unread.
pub fn has_peer_left(socket: RawFd) -> bool {
    #[cfg(target_os = "linux")]
    const LEFT: libc::c_short = libc::POLLRDHUP;
    #[cfg(not(target_os = "linux"))]
    const LEFT: libc::c_short = libc::POLLHUP;
    let mut asked = libc::pollfd { fd: socket, events: LEFT, revents: 0 };
    // SAFETY: the call is given one `pollfd`, and is told of one. It changes nothing, whatever the descriptor.
    unsafe { libc::poll(&mut asked, 1, 0) };
    asked.revents & LEFT != 0
}

/// The bytes in a pipe that its reader has yet to take. Anything else that is open for writing has few or none.
pub fn unread_bytes(pipe: RawFd) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`, and is given a place for one. It changes nothing, whatever the descriptor.
    unsafe { libc::ioctl(pipe, libc::FIONREAD, &mut bytes) };
    bytes.max(0) as usize
}
