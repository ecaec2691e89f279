//! The places of `--parallel` and `--queue`. All that a request makes the server hold, it holds only while it has one:
//! its body, its prompt, and what its client has not read of its reply.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::connection::{Connection, Connections};

/// How long a request waits for the place of a stalled one, which the engine gives up only between batches.
const HANDOVER: Duration = Duration::from_secs(2);

/// One place for each request that may be arriving, waiting, running or being read.
pub struct Places {
    pub count: usize,
    pub connections: Arc<Connections>,
    free: Arc<Semaphore>,
    /// Each request that has yet to be computed has a copy.
    unfinished: Arc<()>,
}

/// One request's place. It is free again when both the reply's writer and the engine have dropped it.
pub struct Place {
    _permit: OwnedSemaphorePermit,
    connection: Connection,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.connection.set_idle(true);
    }
}

/// A place, in the hands of whatever computes for its request. The default is that of a request with no client.
#[derive(Clone, Default)]
pub struct Unfinished {
    _place: Option<Arc<Place>>,
    _counted: Arc<()>,
}

impl Places {
    pub fn new(count: usize) -> Self {
        Self { count, connections: Arc::default(), free: Arc::new(Semaphore::new(count)), unfinished: Arc::default() }
    }

    /// A free place, or else that of a client which is keeping the server waiting.
    pub async fn take(&self, connection: &Connection) -> Option<Arc<Place>> {
        let permit = match self.free.clone().try_acquire_owned() {
            Ok(permit) => permit,
            Err(_) if self.connections.close_a_stalled_one() => {
                tokio::time::timeout(HANDOVER, self.free.clone().acquire_owned()).await.ok()?.ok()?
            }
            Err(_) => return None,
        };
        connection.set_idle(false);
        Some(Arc::new(Place { _permit: permit, connection: connection.clone() }))
    }

    pub fn begin_work(&self, place: &Arc<Place>) -> Unfinished {
        Unfinished { _place: Some(place.clone()), _counted: self.unfinished.clone() }
    }

    /// Whether nothing is left to compute. Clients may still be reading.
    pub fn are_all_computed(&self) -> bool {
        Arc::strong_count(&self.unfinished) == 1
    }
}
