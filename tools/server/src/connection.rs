//! The open connections, and how long each has kept the server waiting. One that keeps it waiting too long is closed.

use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use axum::extract::connect_info::Connected;
use axum::serve::IncomingStream;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};

use super::{locked, socket};

/// How long a client may read nothing of its reply.
const UNREAD_TIME: Duration = Duration::from_secs(60);
/// How long a client may keep the server waiting while another needs what it holds.
const GRACE: Duration = Duration::from_secs(2);
/// A body that has brought so many more bytes is no longer keeping the server waiting.
const UPLOAD_STEP: usize = 16 << 10;
/// Connections that may be open besides those of the requests that have a place.
const IDLE_CONNECTIONS: usize = 512;
/// How often a wait is looked at again.
const TICK: Duration = Duration::from_millis(100);

/// One client's connection, as its requests see it.
#[derive(Clone)]
pub struct Connection(Arc<Mutex<Watch>>);

/// What is known of one connection.
struct Watch {
    /// Since when it has had no request with a place. Absent while it has one.
    idle: Option<Instant>,
    /// While a body is on its way: the bytes that have come since its last full step.
    uploading: Option<Stall>,
    /// While nothing more can be sent: the bytes that the client has yet to take.
    unread: Option<Stall>,
    /// It is open for as long as `is_closed` is false.
    socket: RawFd,
    is_closed: bool,
    /// The task that serves it.
    task: Option<Waker>,
}

/// When a transfer last made progress, with a count of bytes by which the next is known.
#[derive(Clone, Copy)]
struct Stall {
    since: Instant,
    bytes: usize,
}

impl Stall {
    fn from_now(bytes: usize) -> Self {
        Self { since: Instant::now(), bytes }
    }
}

impl Watch {
    fn note_received(&mut self, bytes: usize) {
        let Some(upload) = &mut self.uploading else { return };
        upload.bytes += bytes;
        if upload.bytes >= UPLOAD_STEP {
            *upload = Stall::from_now(0);
        }
    }

    /// The connection's task is not told of all that a client does. It can write again only when much of the system's
    /// buffer is free, and it sees no close behind bytes that it has not asked for.
    fn ask_the_system(&mut self) {
        if self.is_closed {
            return;
        }
        if let Some(unread) = &mut self.unread
            && let Some(queued) = socket::queued_bytes(self.socket)
            && queued < unread.bytes
        {
            *unread = Stall::from_now(queued);
        }
        if self.idle.is_none() && socket::has_peer_left(self.socket) {
            self.close();
        }
    }

    /// Its task fails at its next read or write, and drops all that it has.
    fn close(&mut self) {
        self.is_closed = true;
        self.task.take().into_iter().for_each(Waker::wake);
    }
}

impl Connection {
    pub fn set_idle(&self, is_idle: bool) {
        locked(&self.0).idle = is_idle.then(Instant::now);
    }

    pub fn set_uploading(&self, is_uploading: bool) {
        locked(&self.0).uploading = is_uploading.then(|| Stall::from_now(0));
    }
}

/// All the connections that are open.
#[derive(Default)]
pub struct Connections(Mutex<Vec<Weak<Mutex<Watch>>>>);

impl Connections {
    fn open(&self) -> Vec<Arc<Mutex<Watch>>> {
        let mut all = locked(&self.0);
        all.retain(|watch| watch.upgrade().is_some_and(|watch| !locked(&watch).is_closed));
        all.iter().filter_map(Weak::upgrade).collect()
    }

    /// Closes the one that has waited longest, if that is longer than `limit`. `since` says which waits count.
    fn close_longest(&self, limit: Duration, since: impl Fn(&Watch) -> Option<Instant>) -> bool {
        let waits = self.open().into_iter().filter_map(|watch| {
            let since = since(&locked(&watch))?;
            Some((since, watch))
        });
        let longest = waits.min_by_key(|&(since, _)| since).filter(|(since, _)| since.elapsed() > limit);
        longest.inspect(|(_, watch)| locked(watch).close()).is_some()
    }

    /// Closes a connection that holds a place and neither sends its body nor reads its reply. Says whether there was one.
    pub fn close_a_stalled_one(&self) -> bool {
        self.close_longest(GRACE, |watch| {
            Some(watch.uploading.or(watch.unread).filter(|_| watch.idle.is_none())?.since)
        })
    }

    /// Closes those whose clients have left, or have long read nothing. Runs for as long as the server does.
    pub async fn close_the_abandoned(&self) {
        loop {
            tokio::time::sleep(TICK).await;
            for watch in self.open() {
                locked(&watch).ask_the_system();
            }
            while self.close_longest(UNREAD_TIME, |watch| Some(watch.unread?.since)) {}
        }
    }
}

/// Takes connections, up to a limit. At the limit, the one that has been idle longest makes way.
pub struct Listener {
    socket: TcpListener,
    connections: Arc<Connections>,
    most: usize,
}

impl Listener {
    pub fn new(socket: TcpListener, connections: Arc<Connections>, places: usize) -> Self {
        Self { socket, connections, most: places + IDLE_CONNECTIONS }
    }

    async fn make_way(&self) {
        if self.connections.close_longest(GRACE, |watch| watch.idle) {
            tokio::task::yield_now().await;
        } else {
            tokio::time::sleep(TICK).await;
        }
    }
}

impl axum::serve::Listener for Listener {
    type Io = Watched;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Watched, SocketAddr) {
        let (stream, address) = loop {
            match self.socket.accept().await {
                Ok(accepted) => break accepted,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                // The process may have no more files.
                Err(_) => self.make_way().await,
            }
        };
        while self.connections.open().len() >= self.most {
            self.make_way().await;
        }
        _ = stream.set_nodelay(true);
        let watch = Watch {
            idle: Some(Instant::now()),
            uploading: None,
            unread: None,
            socket: stream.as_raw_fd(),
            is_closed: false,
            task: None,
        };
        let watch = Arc::new(Mutex::new(watch));
        locked(&self.connections.0).push(Arc::downgrade(&watch));
        (Watched { stream, connection: Connection(watch) }, address)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}

impl Connected<IncomingStream<'_, Listener>> for Connection {
    fn connect_info(stream: IncomingStream<'_, Listener>) -> Self {
        stream.io().connection.clone()
    }
}

/// A socket that notes when it cannot be written, and that can be closed from outside.
pub struct Watched {
    stream: TcpStream,
    connection: Connection,
}

impl Drop for Watched {
    fn drop(&mut self) {
        locked(&self.connection.0).close();
    }
}

impl Watched {
    /// Fails if it has been closed, and otherwise has this task woken when it is.
    fn check(&self, context: &Context) -> io::Result<()> {
        let mut watch = locked(&self.connection.0);
        if watch.is_closed {
            return Err(ErrorKind::TimedOut.into());
        }
        watch.task = Some(context.waker().clone());
        Ok(())
    }
}

impl AsyncRead for Watched {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        self.check(context)?;
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        locked(&self.connection.0).note_received(buffer.filled().len() - before);
        read
    }
}

impl AsyncWrite for Watched {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.check(context)?;
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, parts);
        let mut watch = locked(&self.connection.0);
        watch.unread = written.is_pending().then(|| watch.unread.unwrap_or(Stall::from_now(usize::MAX)));
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.check(context)?;
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
