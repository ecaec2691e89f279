//! What a person types in a chat, with line editing and history.

use std::io::{ErrorKind, IsTerminal, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use anyhow::Result;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use crate::signals;

/// What stands before and after a message of several lines.
const FENCE: &str = "\"\"\"";
const HISTORY_ENTRIES: usize = 1000;
/// The values of `TERM` for which rustyline leaves lines to the terminal, and the bytes at which that cuts one.
const PLAIN_TERMINALS: [&str; 3] = ["dumb", "cons25", "emacs"];
const PLAIN_LINE: usize = 4095;
/// Has a terminal mark the start and the end of a paste, or no longer.
const MARK_PASTES: &str = "\x1b[?2004h";
const MARK_NO_PASTES: &str = "\x1b[?2004l";

/// What a person has done at the prompt.
pub enum Typed {
    /// A message or a command.
    Line(String),
    /// What stood between fences, which is never a command.
    Message(String),
    /// Ctrl-C.
    Cancel,
    /// Ctrl-D.
    End,
}

/// The terminal of a chat.
pub struct Editor {
    lines: DefaultEditor,
    history_file: Option<PathBuf>,
    /// The terminal's settings as they were, if they have been changed.
    original: Option<libc::termios>,
}

impl Editor {
    pub fn open() -> Result<Self> {
        // Replies may go to a file, and the line that is being typed must not.
        let behavior = if std::io::stdout().is_terminal() { Behavior::Stdio } else { Behavior::PreferTerm };
        let config = Config::builder().behavior(behavior).max_history_size(HISTORY_ENTRIES)?.history_ignore_space(true);
        let mut lines = signals::keeping_the_interrupt_handler(|| DefaultEditor::with_config(config.build()))?;
        lines.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        lines.bind_sequence(KeyEvent(KeyCode::Tab, Modifiers::NONE), Cmd::Insert(1, "\t".to_owned()));

        let folder = dirs::state_dir().or_else(dirs::data_dir).map(|folder| folder.join("hipc"));
        let history_file =
            folder.filter(|folder| std::fs::create_dir_all(folder).is_ok()).map(|folder| folder.join("history"));
        // A chat works without its history.
        _ = history_file.as_ref().map(|file| lines.load_history(file));

        let terminal = std::env::var("TERM").unwrap_or_default().to_lowercase();
        let original = if PLAIN_TERMINALS.contains(&terminal.as_str()) { None } else { hold_typing() };
        if let Some(original) = original {
            signals::before_dying(move || restore(&original));
        }
        Ok(Self { lines, history_file, original })
    }

    /// Whether the terminal takes escape codes.
    pub fn is_capable(&self) -> bool {
        self.original.is_some()
    }

    pub fn read(&mut self) -> Result<Typed> {
        let typed = self.read_message()?;
        if self.is_capable() {
            send(MARK_PASTES);
        }
        if let Typed::Line(text) | Typed::Message(text) = &typed
            && self.lines.add_history_entry(text)?
        {
            _ = self.history_file.as_ref().map(|file| self.lines.append_history(file));
        }
        Ok(typed)
    }

    /// One line with all that was pasted into it, or the lines between two fences.
    fn read_message(&mut self) -> Result<Typed> {
        let first = self.read_line("> ")?;
        let Typed::Line(line) = &first else { return Ok(first) };
        // A paste may start with a docstring, and is whole already.
        let opens_a_fence =
            |rest: &&str| !rest.contains('\n') && !rest.trim_end().trim_end_matches(FENCE).contains(FENCE);
        let Some(mut text) = line.strip_prefix(FENCE).filter(opens_a_fence).map(str::to_owned) else {
            return Ok(first);
        };
        while !text.trim_end().ends_with(FENCE) {
            let Typed::Line(line) = self.read_line(". ")? else { return Ok(Typed::Cancel) };
            text = format!("{text}\n{line}");
        }
        Ok(Typed::Message(text.trim_end().strip_suffix(FENCE).unwrap_or(&text).trim_matches('\n').to_owned()))
    }

    fn read_line(&mut self, prompt: &str) -> Result<Typed> {
        match self.lines.readline(prompt) {
            Ok(line) if !self.is_capable() && line.len() >= PLAIN_LINE => {
                eprintln!("This terminal cuts a line at {PLAIN_LINE} bytes, so that was not sent. Use -f FILE.");
                Ok(Typed::Line(String::new()))
            }
            Ok(line) => Ok(Typed::Line(line)),
            Err(ReadlineError::Interrupted) => Ok(Typed::Cancel),
            Err(ReadlineError::Eof) => Ok(Typed::End),
            Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                // SAFETY: the call takes no pointer. It drops the rest of what was typed, which is no message alone.
                unsafe { libc::tcflush(libc::STDIN_FILENO, libc::TCIFLUSH) };
                eprintln!("That is not UTF-8, so it was not sent.");
                Ok(Typed::Line(String::new()))
            }
            Err(error) => Err(error.into()),
        }
    }
}

impl Drop for Editor {
    fn drop(&mut self) {
        if let Some(original) = &self.original {
            restore(original);
        }
    }
}

fn send(code: &str) {
    if std::io::stderr().is_terminal() {
        _ = std::io::stderr().write_all(code.as_bytes());
    }
}

fn restore(original: &libc::termios) {
    send(MARK_NO_PASTES);
    set_terminal(original);
}

/// Has what is typed or pasted during a reply wait whole and unseen, for the next prompt. A terminal would otherwise cut
/// its lines at 4 KB. Gives the settings as they were.
fn hold_typing() -> Option<libc::termios> {
    // SAFETY: zeroes are a valid `termios`, which the call fills in.
    let original = unsafe {
        let mut settings: libc::termios = std::mem::zeroed();
        (libc::tcgetattr(libc::STDIN_FILENO, &mut settings) == 0).then_some(settings)?
    };
    set_terminal(&libc::termios { c_lflag: original.c_lflag & !(libc::ICANON | libc::ECHO), ..original });
    Some(original)
}

fn set_terminal(settings: &libc::termios) {
    // SAFETY: the call only reads the settings.
    unsafe { libc::tcsetattr(std::io::stdin().as_raw_fd(), libc::TCSANOW, settings) };
}
