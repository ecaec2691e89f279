//! Runs an emulated launch. Blocks run one after another, and a block's threads are fibers.
//!
//! Each warp runs as far ahead of the others as its barriers allow, and every other launch takes blocks, warps and lanes
//! in reverse. A result that depends on their order is a race, and shows as bits that differ between runs.

use std::ffi::c_void;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use hipc_ir::tape::Geometry;

use super::Address;
use crate::{Error, Result};

const STACK_BYTES: usize = 128 << 10;
const WARP: usize = 32;

pub(crate) type Entry = unsafe extern "C" fn(*const Fiber);

/// The twin of `Fiber` in `host.h`.
#[repr(C)]
pub(crate) struct Fiber {
    args: *const Address,
    shared: *mut u8,
    mail: *mut u32,
    scheduler: *const c_void,
    wait: unsafe extern "C" fn(*const c_void, u32),
    thread: u32,
    block: [u32; 3],
}

#[derive(Clone, Copy, PartialEq)]
enum Reached {
    WarpBarrier,
    BlockBarrier,
    End,
}

type Thread = Coroutine<(), Reached, (), DefaultStack>;

unsafe extern "C" fn wait(scheduler: *const c_void, whole_block: u32) {
    // SAFETY: this is the yielder of the fiber that is calling, which lives on that fiber's stack.
    let yielder = unsafe { &*scheduler.cast::<Yielder<(), Reached>>() };
    yielder.suspend(if whole_block == 0 { Reached::WarpBarrier } else { Reached::BlockBarrier });
}

#[derive(Default)]
pub(super) struct Fibers {
    stacks: Vec<DefaultStack>,
    reverse: bool,
}

impl Fibers {
    /// # Safety
    /// `entry` is a loaded kernel, and `geometry` and `args` are its own.
    pub unsafe fn launch(&mut self, entry: Entry, geometry: &Geometry, args: &[Address]) -> Result<()> {
        while self.stacks.len() < geometry.threads {
            self.stacks.push(
                DefaultStack::new(STACK_BYTES)
                    .map_err(|error| Error::Device(format!("no stack for an emulated thread: {error}")))?,
            );
        }
        self.reverse = !self.reverse;
        let [x, y, z] = geometry.grid;
        let args = args.as_ptr();
        let mut shared = vec![0u128; geometry.shared_bytes.div_ceil(16) + 1];
        let mut mail = vec![0u32; 16 * geometry.threads];
        for nth in 0..x * y * z {
            let at = if self.reverse { x * y * z - 1 - nth } else { nth };
            // All ones are NaN in every format. The last word is a guard.
            shared.fill(u128::MAX);
            let block = [at % x, at / x % y, at / x / y].map(|index| index as u32);
            let shared_at = shared.as_mut_ptr().cast();
            let mail = mail.as_mut_ptr();
            let mut threads = Vec::from_iter(self.stacks.drain(..geometry.threads).zip(0..).map(|(stack, thread)| {
                Thread::with_stack(stack, move |yielder, ()| {
                    let fiber = Fiber {
                        args,
                        shared: shared_at,
                        mail,
                        scheduler: std::ptr::from_ref(yielder).cast(),
                        wait,
                        thread,
                        block,
                    };
                    // SAFETY: the caller vouches for the kernel, and the memory outlives every fiber of the block.
                    unsafe { entry(&fiber) }
                })
            }));
            if self.reverse {
                threads.reverse();
            }
            let ended = run_block(&mut threads);
            self.stacks.extend(threads.into_iter().map(|mut thread| {
                // SAFETY: a fiber that was left at a barrier holds nothing that needs dropping.
                unsafe { thread.force_reset() };
                thread.into_stack()
            }));
            match (ended, shared.last()) {
                (Some(()), Some(&u128::MAX)) => {}
                (Some(()), _) => return Err(Error::Device(format!("block {block:?} wrote past its shared memory"))),
                (None, _) => {
                    return Err(Error::Device(format!(
                        "the threads of block {block:?} do not all reach the same barrier"
                    )));
                }
            }
        }
        Ok(())
    }
}

/// What all of `reached` are, if they agree.
fn agreed(mut reached: impl Iterator<Item = Option<Reached>>) -> Option<Reached> {
    let first = reached.next()??;
    reached.all(|other| other == Some(first)).then_some(first)
}

fn run_block(threads: &mut [Thread]) -> Option<()> {
    let resume = |thread: &mut Thread| {
        Some(if let CoroutineResult::Yield(reached) = thread.resume(()) { reached } else { Reached::End })
    };
    let run_warp = |lanes: &mut [Thread]| loop {
        match agreed(lanes.iter_mut().map(resume)) {
            Some(Reached::WarpBarrier) => {}
            other => return other,
        }
    };
    while agreed(threads.chunks_mut(WARP).map(run_warp))? != Reached::End {}
    Some(())
}
