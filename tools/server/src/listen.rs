//! The socket, the HTTP threads, and the end that a signal brings.

use std::io::{self, Write};
use std::net::ToSocketAddrs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::Router;
use tokio::net::TcpSocket;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use super::connection::{Connection, Listener};
use super::places::Places;

/// How long a stopping server that has nothing left to compute waits for clients to finish reading.
const LINGER: Duration = Duration::from_secs(10);

/// An address that is ours, and takes no connection yet.
pub struct Port(TcpSocket);

impl Port {
    /// Comes before the model loads, so that a port in use is reported at once.
    pub fn bind(host: &str, port: u16) -> Result<Self> {
        let socket = bound_socket(host, port).with_context(|| format!("cannot listen on {host}, port {port}"))?;
        Ok(Self(socket))
    }

    pub fn is_local(&self) -> bool {
        self.0.local_addr().is_ok_and(|address| address.ip().is_loopback())
    }

    /// Serves until SIGTERM or SIGINT, and then until the requests that were taken have ended, or a second signal.
    pub(super) fn serve(self, router: Router, model: &str, places: &Places) -> Result<()> {
        super::service::threads()?.block_on(async {
            let mut terminate = signal(SignalKind::terminate())?;
            let mut interrupt = signal(SignalKind::interrupt())?;
            let mut signalled = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
            let address = self.0.local_addr()?;
            let listener = self.0.listen(1024).with_context(|| format!("cannot listen on {address}"))?;
            _ = writeln!(io::stderr(), "Serving {model} at http://{address}/v1");
            _ = writeln!(io::stderr(), "To chat in a browser, open http://{address}/");

            let (stop, stopped) = oneshot::channel::<()>();
            let connections = places.connections.clone();
            let listener = Listener::new(listener, connections.clone(), places.count);
            tokio::spawn(async move { connections.close_the_abandoned().await });
            let routes = router.into_make_service_with_connect_info::<Connection>();
            let serving = axum::serve(listener, routes).with_graceful_shutdown(async move { _ = stopped.await });
            let serving = tokio::spawn(serving.into_future());
            signalled().await;
            // Dropping the sender wakes the receiver, which ends the taking of new connections.
            drop(stop);
            _ = writeln!(io::stderr(), "Finishing the requests that were taken. A second signal ends them.");
            tokio::select! {
                served = serving => Ok(served??),
                () = lingered(|| places.are_all_computed()) => Ok(()),
                () = signalled() => stop_at_once(),
            }
        })
    }
}

/// Waits for no thread, since the reason for a second signal may be one that is stuck.
fn stop_at_once() -> ! {
    _ = writeln!(io::stderr(), "error: stopped before every request had ended");
    std::process::exit(1)
}

/// A socket at the host's first address. An IPv6 host may be written in square brackets.
fn bound_socket(host: &str, port: u16) -> io::Result<TcpSocket> {
    let mut addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs()?;
    let address = addresses.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

/// Ends when the server has been idle for all of [`LINGER`].
async fn lingered(is_idle: impl Fn() -> bool) {
    let mut last_busy = Instant::now();
    while last_busy.elapsed() < LINGER {
        tokio::time::sleep(LINGER / 100).await;
        if !is_idle() {
            last_busy = Instant::now();
        }
    }
}
