//! A runtime stays on the thread that loaded it. Python's threads send that thread work, and wait for the results without
//! the GIL, in short turns, so that Ctrl-C is seen at once.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Result, anyhow};
use pyo3::prelude::*;

const TURN: Duration = Duration::from_millis(50);
/// Lowering recurses, so the thread has as much stack as a main thread and more.
const STACK_BYTES: usize = 16 << 20;

type Task<M> = Box<dyn FnOnce(&mut M) + Send>;

/// The thread of one model, until that is closed.
pub struct Owner<M>(Mutex<Option<Thread<M>>>);

/// A thread that has a model.
struct Thread<M> {
    tasks: Sender<Task<M>>,
    thread: JoinHandle<()>,
    /// A forked process has a copy of this, and no such thread.
    process: u32,
}

/// Where work puts its results.
pub struct Outlet<T> {
    sender: Sender<Result<Option<T>>>,
    is_unwanted: Arc<AtomicBool>,
}

/// The results of some work. Dropping it tells the work to end.
pub struct Results<T> {
    receiver: Mutex<Receiver<Result<Option<T>>>>,
    is_unwanted: Arc<AtomicBool>,
}

fn channel<T>() -> (Outlet<T>, Results<T>) {
    let (sender, receiver) = mpsc::channel();
    let is_unwanted = Arc::new(AtomicBool::new(false));
    (Outlet { sender, is_unwanted: is_unwanted.clone() }, Results { receiver: Mutex::new(receiver), is_unwanted })
}

pub fn raised(error: anyhow::Error) -> PyErr {
    crate::Error::new_err(format!("{error:#}"))
}

impl<M: 'static> Owner<M> {
    pub fn start(python: Python, load: impl FnOnce() -> Result<M> + Send + 'static) -> PyResult<Self> {
        let (tasks, inbox) = mpsc::channel::<Task<M>>();
        let (outlet, loading) = channel::<()>();
        let run = move || match load() {
            Ok(mut model) => {
                outlet.end(Ok(()));
                inbox.iter().for_each(|task| task(&mut model));
            }
            Err(error) => outlet.end(Err(error)),
        };
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(run)?;
        loading.next(python)?;
        Ok(Self(Mutex::new(Some(Thread { tasks, thread, process: std::process::id() }))))
    }

    /// Queues work behind any other.
    pub fn send<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut M, &Outlet<T>) -> Result<()> + Send + 'static,
    ) -> PyResult<Results<T>> {
        let thread = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let thread = thread.as_ref().ok_or_else(|| raised(anyhow!("the model has been closed")))?;
        if thread.process != std::process::id() {
            return Err(raised(anyhow!("a model cannot be used in a forked process; load it there")));
        }
        let (outlet, results) = channel();
        _ = thread.tasks.send(Box::new(move |model| {
            let outcome = work(model, &outlet);
            outlet.end(outcome);
        }));
        Ok(results)
    }

    /// Waits until the model's memory is free.
    pub fn close(&self, python: Python) {
        let open = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        let Some(Thread { tasks, thread, process }) = open else { return };
        drop(tasks);
        if process == std::process::id() {
            python.detach(|| _ = thread.join());
        }
    }
}

impl<T> Outlet<T> {
    pub fn give(&self, result: T) {
        _ = self.sender.send(Ok(Some(result)));
    }

    pub fn is_unwanted(&self) -> bool {
        self.is_unwanted.load(Relaxed)
    }

    fn end(self, outcome: Result<()>) {
        _ = self.sender.send(outcome.map(|()| None));
    }
}

impl<T: Send> Results<T> {
    /// The next result, or nothing when the work has ended.
    pub fn next(&self, python: Python) -> PyResult<Option<T>> {
        loop {
            python.check_signals()?;
            match python.detach(|| self.receiver.lock().unwrap_or_else(PoisonError::into_inner).recv_timeout(TURN)) {
                Ok(result) => return result.map_err(raised),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(raised(anyhow!("the model's thread has failed"))),
            }
        }
    }
}

impl<T> Results<T> {
    pub fn cancel(&self) {
        self.is_unwanted.store(true, Relaxed);
    }
}

impl<T> Drop for Results<T> {
    fn drop(&mut self) {
        self.cancel();
    }
}
