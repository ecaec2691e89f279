//! What the ranks of one model share, and the collectives of devices that run on the host.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use hipc_ir::primitive::collective::Kind;
use hipc_ir::tape::{Kernel, Work};

use super::Address;
use super::nccl::UniqueId;
use crate::{Error, Result};

/// How often a rank that waits looks whether it should give up.
pub(super) const GLANCE: Duration = Duration::from_millis(1);

/// The ranks of one model.
pub(crate) struct Team {
    pub ranks: usize,
    /// How long a rank waits for the others.
    pub patience: Duration,
    has_failed: AtomicBool,
    /// What NCCL knows the team by, from the first rank that joins.
    pub(super) id: OnceLock<std::result::Result<UniqueId, String>>,
    rendezvous: Mutex<Rendezvous>,
    all_arrived: Condvar,
}

/// Where ranks on the host hand each other their values.
struct Rendezvous {
    /// Of the collective that is under way, by rank.
    arrived: Vec<Option<Vec<f32>>>,
    /// Of the last that all came to. The next cannot end before each has taken this.
    complete: Arc<Vec<Vec<f32>>>,
    ended: u64,
}

/// One rank's place in its team.
#[derive(Clone)]
pub(crate) struct Seat {
    pub team: Arc<Team>,
    pub rank: usize,
}

impl Team {
    pub fn new(ranks: usize, patience: Duration) -> Self {
        let rendezvous = Rendezvous { arrived: vec![None; ranks], complete: Arc::default(), ended: 0 };
        Self {
            ranks,
            patience,
            has_failed: AtomicBool::new(false),
            id: OnceLock::new(),
            rendezvous: Mutex::new(rendezvous),
            all_arrived: Condvar::new(),
        }
    }

    /// Makes every rank stop waiting, for good.
    pub fn give_up(&self) {
        self.has_failed.store(true, Ordering::Relaxed);
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    /// Fails if a rank that has waited since then should wait no more.
    pub(super) fn may_wait_on(&self, since: Instant) -> Result<()> {
        if self.has_failed() {
            return Err(Error::Device("another rank has failed".into()));
        }
        if since.elapsed() > self.patience {
            let patience = self.patience;
            return Err(Error::Device(format!(
                "a collective did not finish within {patience:?} (--collective-timeout)"
            )));
        }
        Ok(())
    }
}

impl Seat {
    /// Gives every rank's values, once all have brought theirs.
    fn meet(&self, own: Vec<f32>) -> Result<Arc<Vec<Vec<f32>>>> {
        let team = &*self.team;
        let since = Instant::now();
        let mut rendezvous = team.rendezvous.lock().unwrap_or_else(PoisonError::into_inner);
        let before = rendezvous.ended;
        rendezvous.arrived[self.rank] = Some(own);
        if rendezvous.arrived.iter().all(Option::is_some) {
            rendezvous.complete = Arc::new(rendezvous.arrived.iter_mut().filter_map(Option::take).collect());
            rendezvous.ended += 1;
            team.all_arrived.notify_all();
        }
        while rendezvous.ended == before {
            team.may_wait_on(since)?;
            rendezvous = team.all_arrived.wait_timeout(rendezvous, GLANCE).unwrap_or_else(PoisonError::into_inner).0;
        }
        Ok(rendezvous.complete.clone())
    }
}

/// A collective with its addresses.
pub(super) struct Exchange {
    pub kind: Kind,
    pub ranks: usize,
    pub input: Address,
    pub staging: Option<Address>,
    pub output: Address,
    pub rows: usize,
    /// The floats in a row of the input.
    pub width: usize,
}

impl Exchange {
    pub fn of(kernel: &Kernel, args: &[Address]) -> Option<Self> {
        let Work::Collective(collective) = kernel.work else { return None };
        Some(Self {
            kind: collective.node.kind,
            ranks: collective.node.ranks,
            input: args[1 + collective.input.param],
            staging: collective.staging.map(|staging| args[1 + staging.param]),
            output: args[1 + collective.output.param],
            rows: kernel.rows,
            width: kernel.ty(collective.input).elements(),
        })
    }

    pub fn floats(&self) -> usize {
        self.rows * self.width
    }

    /// With no seat, the rank's own values stand for the others'.
    ///
    /// # Safety
    /// The buffers are in the host's memory, and have the collective's sizes.
    pub unsafe fn run_on_the_host(&self, seat: Option<&Seat>) -> Result<()> {
        // SAFETY: the caller vouches for the input.
        let own = unsafe { std::slice::from_raw_parts(self.input as *const f32, self.floats()) }.to_vec();
        let all = match seat {
            Some(seat) => seat.meet(own)?,
            None if self.kind == Kind::AllReduce => Arc::new(vec![own]),
            None => Arc::new(vec![own; self.ranks]),
        };
        let result: Vec<f32> = match self.kind {
            Kind::AllReduce => (0..self.floats()).map(|at| all.iter().map(|terms| terms[at]).sum()).collect(),
            Kind::AllGather => {
                let row_of_each = |row: usize| all.iter().flat_map(move |own| &own[row * self.width..][..self.width]);
                (0..self.rows).flat_map(row_of_each).copied().collect()
            }
        };
        // SAFETY: the caller vouches for the output.
        unsafe { (self.output as *mut f32).copy_from_nonoverlapping(result.as_ptr(), result.len()) };
        Ok(())
    }
}
