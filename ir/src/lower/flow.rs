//! Orders the launches of several cards so that each runs in as few stretches as it can, with all that it takes from others
//! arriving first.
//!
//! A card must wait until its values have been taken. With this order it is then done with the forward, and can start on the
//! next chunk of a prompt while the later cards run this one.

use std::collections::VecDeque;

use crate::id::DeviceId;
use crate::tape::{Launch, Place, Tape, Work};

/// The launches that one device has yet to make.
#[derive(Default)]
struct Pending {
    /// What it takes from other devices, in any order.
    transfers: Vec<Launch>,
    /// All others, whose order stays.
    own: VecDeque<Launch>,
}

/// A tape whose launches are being put in a new order.
struct Flow<'a> {
    tape: &'a Tape,
    ordered: Vec<Launch>,
    /// For each buffer, whether it is scratch that no launch so far has written.
    is_awaited: Vec<bool>,
    count: usize,
}

impl Flow<'_> {
    fn is_ready(&self, launch: &Launch) -> bool {
        let kernel = &self.tape.kernels[launch.kernel];
        let must_be_last = matches!(kernel.work, Work::Sample(_));
        let mut reads = kernel.params.iter().zip(&launch.args).filter(|(param, _)| param.access.is_read());
        reads.all(|(_, arg)| !self.is_awaited[arg.0]) && (!must_be_last || self.ordered.len() + 1 == self.count)
    }

    fn push(&mut self, launch: Launch) {
        launch.args.iter().for_each(|arg| self.is_awaited[arg.0] = false);
        self.ordered.push(launch);
    }

    /// Makes all of a device's launches that are ready, and says whether there were any.
    fn take_turn(&mut self, pending: &mut Pending) -> bool {
        let before = self.ordered.len();
        let arriving = Vec::from_iter(pending.transfers.extract_if(.., |transfer| self.is_ready(transfer)));
        arriving.into_iter().for_each(|transfer| self.push(transfer));
        while pending.own.front().is_some_and(|launch| self.is_ready(launch)) {
            self.push(pending.own.pop_front().expect("it has a front"));
        }
        self.ordered.len() > before
    }
}

/// `cards` counts the devices before the host. The host goes first, since it has the first layers.
pub(super) fn order(tape: &mut Tape, cards: usize) {
    let mut devices = Vec::from_iter(tape.devices.iter().map(|_| Pending::default()));
    let launches = std::mem::take(&mut tape.launches);
    let count = launches.len();
    for launch in launches {
        let pending = &mut devices[launch.device.0];
        match tape.kernels[launch.kernel].work {
            Work::Transfer(_) => pending.transfers.push(launch),
            _ => pending.own.push_back(launch),
        }
    }
    devices.rotate_left(cards % tape.devices.len());

    let is_awaited = tape.buffers.iter().map(|buffer| matches!(buffer.place, Place::Arena(_))).collect();
    let mut flow = Flow { tape, ordered: Vec::new(), is_awaited, count };
    while devices.iter_mut().any(|pending| flow.take_turn(pending)) {}
    assert_eq!(flow.ordered.len(), count, "the order in which they were emitted is always possible");
    tape.launches = flow.ordered;
}

/// The card that hands a value on to `to`, if that is not the one which has it. Were it sent straight, the first card would wait
/// for the last.
pub(super) fn relay(from: DeviceId, to: DeviceId, cards: usize) -> Option<DeviceId> {
    (to.0 < cards && from.0 + 1 < to.0).then(|| DeviceId(to.0 - 1))
}
