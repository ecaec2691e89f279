//! The socket, the HTTP threads, and the end that a signal brings.

use std::io::Write;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use axum::Router;
use axum::serve::ListenerExt;
use tokio::net::TcpSocket;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

/// How long a stopping server that has nothing left to compute waits for clients to finish reading.
const LINGER: Duration = Duration::from_secs(10);

/// An address that is ours, and takes no connection yet.
pub struct Port(TcpSocket);

impl Port {
    /// Comes before the model loads, so that a port in use is reported at once.
    pub fn bind(host: &str, port: u16) -> Result<Self> {
        let bind = |address: SocketAddr| {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address).map(|()| Self(socket))
        };
        let bound = (host.trim_matches(['[', ']']), port)
            .to_socket_addrs()
            .and_then(|mut addresses| bind(addresses.next().ok_or(std::io::ErrorKind::AddrNotAvailable)?));
        bound.with_context(|| format!("cannot listen on {host}, port {port}"))
    }

    pub fn is_local(&self) -> bool {
        self.0.local_addr().is_ok_and(|address| address.ip().is_loopback())
    }

    /// Serves until SIGTERM or SIGINT, and then until the requests that were taken have ended, or a second signal.
    pub(super) fn serve(self, router: Router, model: &str, is_idle: impl Fn() -> bool) -> Result<()> {
        // The engine needs the cores. Templates and schemas recurse, and so need the stack.
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(2).max_blocking_threads(4).thread_stack_size(16 << 20).enable_all();
        runtime.build()?.block_on(async {
            let mut terminate = signal(SignalKind::terminate())?;
            let mut interrupt = signal(SignalKind::interrupt())?;
            let mut signalled = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
            let address = self.0.local_addr()?;
            let listener = self.0.listen(1024).with_context(|| format!("cannot listen on {address}"))?;
            _ = writeln!(std::io::stderr(), "Serving {model} at http://{address}/v1");

            let (stop, stopped) = oneshot::channel::<()>();
            let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
            let serving = axum::serve(listener, router).with_graceful_shutdown(async move { _ = stopped.await });
            let serving = tokio::spawn(serving.into_future());
            signalled().await;
            drop(stop);
            _ = writeln!(std::io::stderr(), "Finishing the requests that were taken. A second signal ends them.");
            tokio::select! {
                served = serving => Ok(served??),
                () = lingered(is_idle) => Ok(()),
                () = signalled() => bail!("stopped before every request had ended"),
            }
        })
    }
}

async fn lingered(is_idle: impl Fn() -> bool) {
    let mut last_busy = Instant::now();
    while last_busy.elapsed() < LINGER {
        tokio::time::sleep(LINGER / 100).await;
        if !is_idle() {
            last_busy = Instant::now();
        }
    }
}
