//! The thread that changes the folder, so that no batch waits for the disk.

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::SystemTime;

use super::folder::PrefixFolder;
use super::name::Name;
use crate::warn;

/// No task is added while those that are unfinished hold this much memory.
const MOST_QUEUED_BYTES: usize = 128 << 20;

/// A change to the folder.
pub(super) enum Task {
    Tidy,
    Touch { names: Vec<Name>, used: SystemTime },
    Write { name: Name, contents: Vec<u8>, used: SystemTime },
}

/// What is remembered of a task until it is done.
struct Queued {
    /// The file that it writes.
    name: Option<Name>,
    bytes: usize,
}

/// Has tasks done in order. When it is dropped, its thread finishes those that it has, unless the process ends first.
pub(super) struct Writer {
    tasks: Sender<Task>,
    /// Gets a message for each task that is done.
    done: Receiver<()>,
    /// The oldest is first.
    queued: VecDeque<Queued>,
}

impl Writer {
    pub fn start(folder: PrefixFolder) -> io::Result<Self> {
        let (tasks, inbox) = mpsc::channel();
        let (report, done) = mpsc::channel();
        std::thread::Builder::new().name("prefix writer".into()).spawn(move || work(&folder, inbox, &report))?;
        Ok(Self { tasks, done, queued: VecDeque::new() })
    }

    pub fn send(&mut self, task: Task) {
        let queued = match &task {
            Task::Tidy => Queued { name: None, bytes: 0 },
            Task::Touch { names, .. } => Queued { name: None, bytes: size_of_val(&names[..]) },
            Task::Write { name, contents, .. } => Queued { name: Some(*name), bytes: contents.len() },
        };
        self.queued.push_back(queued);
        _ = self.tasks.send(task);
    }

    fn unfinished(&mut self) -> &VecDeque<Queued> {
        while !self.queued.is_empty() {
            match self.done.try_recv() {
                Ok(()) => _ = self.queued.pop_front(),
                Err(TryRecvError::Disconnected) => self.queued.clear(),
                Err(TryRecvError::Empty) => break,
            }
        }
        &self.queued
    }

    pub fn is_idle(&mut self) -> bool {
        self.unfinished().is_empty()
    }

    pub fn has_room(&mut self) -> bool {
        self.unfinished().iter().map(|task| task.bytes).sum::<usize>() < MOST_QUEUED_BYTES
    }

    pub fn will_write(&mut self, name: &Name) -> bool {
        self.unfinished().iter().any(|task| task.name.as_ref() == Some(name))
    }
}

/// Only the first task that fails gives a warning. Later ones are still tried, since the disk may have room again.
fn work(folder: &PrefixFolder, inbox: Receiver<Task>, report: &Sender<()>) {
    let mut has_warned = false;
    for task in inbox {
        let outcome = match task {
            Task::Tidy => folder.tidy(),
            Task::Touch { names, used } => {
                folder.touch(&names, used);
                Ok(())
            }
            Task::Write { name, contents, used } => folder.write(&name, &contents, used),
        };
        if let Err(error) = outcome
            && !has_warned
        {
            has_warned = true;
            warn(format_args!("{}: not all prefixes will be kept there: {error}", folder.path().display()));
        }
        _ = report.send(());
    }
}
