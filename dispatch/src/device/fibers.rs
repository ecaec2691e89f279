//! Runs an emulated launch. Blocks run one after another, and a block's threads are fibers.
//!
//! Each warp runs as far ahead of the others as its barriers allow, and every other launch takes blocks, warps and lanes
//! in reverse. A result that depends on their order is a race, and shows as bits that differ between runs.

use std::ffi::c_void;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use hipc_ir::backend::Geometry;

use super::Address;
use crate::{Error, Result};

const STACK_BYTES: usize = 128 << 10;
const WARP: usize = 32;

/// A kernel that was compiled for the host. Each thread of a block calls it.
pub(crate) type Entry = unsafe extern "C" fn(*const Fiber);

/// What a kernel is told of the thread that runs it. It is the twin of `Fiber` in `host.h`.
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

/// Where a thread has stopped.
#[derive(Clone, Copy, PartialEq)]
enum Reached {
    WarpBarrier,
    BlockBarrier,
    End,
}

/// One GPU thread, as a coroutine that yields at each barrier.
type Thread = Coroutine<(), Reached, (), DefaultStack>;

/// A kernel calls this at a barrier, of its warp or of its whole block.
unsafe extern "C" fn wait(scheduler: *const c_void, whole_block: u32) {
    // SAFETY: this is the yielder of the fiber that is calling, which lives on that fiber's stack.
    let yielder = unsafe { &*scheduler.cast::<Yielder<(), Reached>>() };
    yielder.suspend(if whole_block == 0 { Reached::WarpBarrier } else { Reached::BlockBarrier });
}

/// What the threads of one block have in common.
#[derive(Clone, Copy)]
struct Block {
    entry: Entry,
    args: *const Address,
    shared: *mut u8,
    mail: *mut u32,
    /// Its place in the grid.
    index: [u32; 3],
}

impl Block {
    /// One of its threads, which has yet to start.
    ///
    /// # Safety
    /// `entry` is a loaded kernel with these `args`, and the block's memory outlives the thread.
    unsafe fn thread(self, thread: u32, stack: DefaultStack) -> Thread {
        let Self { entry, args, shared, mail, index } = self;
        Thread::with_stack(stack, move |yielder, ()| {
            let scheduler = std::ptr::from_ref(yielder).cast::<c_void>();
            let fiber = Fiber { args, shared, mail, scheduler, wait, thread, block: index };
            // SAFETY: the caller vouches for the kernel, and the memory outlives every fiber of the block.
            unsafe { entry(&fiber) }
        })
    }
}

/// Runs launches, and keeps the threads' stacks between them.
#[derive(Default)]
pub(super) struct Fibers {
    stacks: Vec<DefaultStack>,
    /// Whether the newest launch takes its blocks, warps and lanes in reverse.
    reverse: bool,
}

impl Fibers {
    /// # Safety
    /// `entry` is a loaded kernel, and `geometry` and `args` are its own.
    pub unsafe fn launch(&mut self, entry: Entry, geometry: &Geometry, args: &[Address]) -> Result<()> {
        self.grow_stacks(geometry.threads)?;
        self.reverse = !self.reverse;
        let [x, y, z] = geometry.grid;
        let blocks = x * y * z;
        let mut shared = vec![0u128; geometry.shared_bytes.div_ceil(16) + 1];
        let mut mail = vec![0u32; 16 * geometry.threads];
        for nth in 0..blocks {
            let at = if self.reverse { blocks - 1 - nth } else { nth };
            let index = [at % x, at / x % y, at / x / y].map(|index| index as u32);
            // All ones are NaN in every format. The last word is a guard.
            shared.fill(u128::MAX);
            let block = Block {
                entry,
                args: args.as_ptr(),
                shared: shared.as_mut_ptr().cast(),
                mail: mail.as_mut_ptr(),
                index,
            };
            // SAFETY: the caller vouches for the kernel, and `shared` and `mail` outlive the call.
            let has_ended = unsafe { self.run_block(block, geometry.threads) };
            if !has_ended {
                return Err(Error::Device(format!("the threads of block {index:?} do not all reach the same barrier")));
            }
            if shared.last() != Some(&u128::MAX) {
                return Err(Error::Device(format!("block {index:?} wrote past its shared memory")));
            }
        }
        Ok(())
    }

    /// Sees that there is a stack for each of so many threads.
    fn grow_stacks(&mut self, threads: usize) -> Result<()> {
        while self.stacks.len() < threads {
            let stack = DefaultStack::new(STACK_BYTES)
                .map_err(|error| Error::Device(format!("no stack for an emulated thread: {error}")))?;
            self.stacks.push(stack);
        }
        Ok(())
    }

    /// Runs a block of `count` threads, and takes their stacks back. Says whether they all came to their end.
    ///
    /// # Safety
    /// The block's `entry` is a loaded kernel with its own `args`, and its memory outlives the call.
    unsafe fn run_block(&mut self, block: Block, count: usize) -> bool {
        let mut threads = Vec::with_capacity(count);
        for (stack, thread) in self.stacks.drain(..count).zip(0..) {
            // SAFETY: the caller vouches for the block, and no thread outlives this call.
            threads.push(unsafe { block.thread(thread, stack) });
        }
        if self.reverse {
            threads.reverse();
        }
        let has_ended = run_warps(&mut threads);
        for mut thread in threads {
            // SAFETY: a fiber that was left at a barrier holds nothing that needs dropping.
            unsafe { thread.force_reset() };
            self.stacks.push(thread.into_stack());
        }
        has_ended
    }
}

/// What all of `reached` are, if they agree.
fn agreed(mut reached: impl Iterator<Item = Option<Reached>>) -> Option<Reached> {
    let first = reached.next()??;
    reached.all(|other| other == Some(first)).then_some(first)
}

/// Runs a thread to its next barrier, or to its end.
fn resume(thread: &mut Thread) -> Reached {
    match thread.resume(()) {
        CoroutineResult::Yield(reached) => reached,
        CoroutineResult::Return(()) => Reached::End,
    }
}

/// Runs a warp to the block's next barrier, or to its end. Gives nothing if its lanes part ways.
fn run_warp(lanes: &mut [Thread]) -> Option<Reached> {
    loop {
        let reached = agreed(lanes.iter_mut().map(|lane| Some(resume(lane))))?;
        if reached != Reached::WarpBarrier {
            return Some(reached);
        }
    }
}

/// Runs a block's warps from barrier to barrier. Says whether they came to their end without parting ways.
fn run_warps(threads: &mut [Thread]) -> bool {
    loop {
        let Some(reached) = agreed(threads.chunks_mut(WARP).map(run_warp)) else { return false };
        if reached == Reached::End {
            return true;
        }
    }
}
