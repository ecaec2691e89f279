//! A chat on a terminal. Replies go to stdout, and all else to stderr.

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hipc_dispatch::Generated;
use hipc_runtime::{Conversation, Event, Image, Purpose, Runtime};
use hipc_text::{Prompt, Said};

use super::editor::{Editor, Typed};
use super::{Runner, decode_rate, saved};
use crate::input::STDIN;
use crate::output::print;
use crate::signals;

const HELP: &str = "\
/image FILE    Show the model an image, with the next message
/system TEXT   Set the system message. Alone, it shows that; with \"\" it removes it
/clear         Start again, with the same system message
/save FILE     Save this chat
/load FILE     Go on with a saved one
/bye           Leave, as Ctrl-D does

Ctrl-C stops a reply. Up and Ctrl-R find earlier messages.
For several lines, paste them, press Alt-Enter, or put them between \"\"\" and \"\"\".";

/// A chat that has begun.
pub struct Chat<'a> {
    runner: &'a Runner<'a>,
    runtime: Runtime,
    conversation: Conversation<'a>,
    /// They go with the next message.
    images: Vec<Image>,
    editor: Editor,
}

impl<'a> Chat<'a> {
    pub fn start(runner: &'a Runner<'a>, conversation: Conversation<'a>, images: Vec<Image>) -> Result<Self> {
        let runtime = runner.start(Purpose::Chat { scores_texts: false })?;
        Ok(Self { runner, runtime, conversation, images, editor: Editor::open()? })
    }

    pub fn run(mut self) -> Result<()> {
        signals::catch_interrupts();
        eprintln!("Chatting on {}. /help lists the commands, and Ctrl-D ends it.", self.runtime.engine().name());
        loop {
            let outcome = match self.editor.read()? {
                Typed::Line(text) | Typed::Message(text) if text.trim().is_empty() => continue,
                Typed::Line(text) => self.take(&text),
                Typed::Message(text) => self.answer(&text).map(ControlFlow::Continue),
                Typed::Cancel => {
                    eprintln!("[Ctrl-D or /bye ends the chat]");
                    continue;
                }
                Typed::End => return Ok(()),
            };
            match outcome {
                Ok(ControlFlow::Break(())) => return Ok(()),
                Ok(ControlFlow::Continue(())) => {}
                // Nobody reads the replies any more.
                Err(error) if error.downcast_ref().is_some_and(is_closed_pipe) => return Err(error),
                Err(error) => eprintln!("error: {error:#}"),
            }
        }
    }

    /// A command is a slash and letters, so a path or a comment that starts a message is none.
    fn take(&mut self, text: &str) -> Result<ControlFlow<()>> {
        let (word, argument) = text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""));
        let is_name =
            |name: &&str| !name.is_empty() && name.chars().all(|letter| letter.is_ascii_alphabetic() || letter == '?');
        let argument = argument.trim();
        match text.starts_with('/').then(|| &word[1..]).filter(is_name).map(str::to_lowercase).as_deref() {
            None => self.answer(text)?,
            Some("bye" | "exit" | "quit" | "help" | "?" | "clear") if !argument.is_empty() => {
                bail!("{word} takes nothing after it; a space before it sends it as text")
            }
            Some("bye" | "exit" | "quit") => return Ok(ControlFlow::Break(())),
            Some("help" | "?") => eprintln!("{HELP}"),
            Some("clear") => {
                self.conversation.clear();
                self.images.clear();
                eprintln!("[the chat is cleared]");
            }
            Some("image") => self.attach(&path(word, argument)?)?,
            Some("system") => self.system(argument)?,
            Some("save") => {
                saved::save(&path(word, argument)?, &self.conversation)?;
                eprintln!("[saved {} messages]", self.conversation.messages().len());
            }
            Some("load") => {
                let path = path(word, argument)?;
                let saved::Loaded { messages, files } = saved::load(&path)?;
                let images = files.iter().map(|file| self.runner.vision()?.read(file)).collect::<Result<_>>();
                self.conversation.replace(messages, images.with_context(|| path.display().to_string())?);
                eprintln!("[loaded {} messages]", self.conversation.messages().len());
            }
            Some(_) => bail!("there is no command {word}; /help lists them, and a space before it sends it as text"),
        }
        Ok(ControlFlow::Continue(()))
    }

    fn attach(&mut self, path: &Path) -> Result<()> {
        ensure!(!self.conversation.is_raw(), "an image needs a chat template, and this chat uses none");
        ensure!(path != Path::new(STDIN), "a chat reads stdin itself, so /image needs a file");
        self.images.push(self.runner.image(path)?);
        eprintln!("[{} image(s) will go with the next message]", self.images.len());
        Ok(())
    }

    fn system(&mut self, text: &str) -> Result<()> {
        ensure!(!self.conversation.is_raw(), "a system message needs a chat template, and this chat uses none");
        if !text.is_empty() {
            self.conversation.set_system(Some(unquoted(text)).filter(|text| !text.is_empty()));
        }
        match self.conversation.system() {
            Some(system) => eprintln!("[the system message is: {}]", printable(system)),
            None => eprintln!("[there is no system message]"),
        }
        Ok(())
    }

    /// A message that gets no reply is taken back, with its images. What a stopped reply has said so far is kept.
    fn answer(&mut self, message: &str) -> Result<()> {
        signals::take_interrupt();
        self.conversation.add_with_images("user", message, std::mem::take(&mut self.images));
        let mut reply = String::new();
        let outcome = self.fitting_prompt().and_then(|prompt| self.reply(prompt, &mut reply));
        if reply.is_empty() && !matches!(outcome, Ok(Some(_))) {
            self.conversation.take_back();
            self.conversation.remember_all();
        } else {
            self.conversation.add("assistant", &reply);
        }
        match outcome? {
            Some(generated) => self.report(&generated),
            None => eprintln!("[stopped]"),
        }
        Ok(())
    }

    /// Leaves out the oldest turns until there is room for a reply.
    fn fitting_prompt(&mut self) -> Result<Prompt> {
        let context = self.runtime.engine().context();
        let mut prompt = self.conversation.prompt()?;
        let whole_length = prompt.tokens.len();
        while prompt.tokens.len() > context * 3 / 4 && self.conversation.forget() {
            prompt = self.conversation.prompt()?;
        }
        let length = prompt.tokens.len();
        ensure!(length <= context, "that makes {length} tokens, past the context of {context}; --context sets another");
        if length < whole_length {
            eprintln!("[the context is nearly full, so the oldest turn is forgotten]");
        }
        Ok(prompt)
    }

    /// Shows a reply as it comes, and adds its content to `whole`. Gives nothing if Ctrl-C has stopped it.
    fn reply(&mut self, prompt: Prompt, whole: &mut String) -> Result<Option<Generated>> {
        let length = prompt.tokens.len();
        let mut ask = self.runner.ask(prompt, self.conversation.pictures());
        ask.expected.thoughts = !self.conversation.is_raw();
        let mut screen = Screen { dims: self.editor.is_capable() && io::stderr().is_terminal(), is_thinking: false };
        let mut stream = self.runtime.stream(self.runner.text, ask)?;
        let mut ended = None;
        while let Some(event) = stream.next_unless(signals::take_interrupt) {
            let said = match event? {
                Event::Token { said, .. } => said,
                Event::End { said, generated } => {
                    tracing::info!("{} of the prompt's {length} tokens were cached", generated.cached);
                    ended = Some(generated);
                    said
                }
            };
            screen.show(&said)?;
            *whole += &said.content;
        }
        print("\n")?;
        Ok(ended)
    }

    fn report(&mut self, generated: &Generated) {
        self.runner.warn_if_full(&mut self.runtime, generated);
        let speed = decode_rate(generated).map(|rate| format!(", {rate:.1} tokens/s")).unwrap_or_default();
        eprintln!("[{} tokens{speed}]", generated.tokens.len());
    }
}

/// Where one reply is shown.
struct Screen {
    /// Whether thoughts can be shown faintly.
    dims: bool,
    is_thinking: bool,
}

impl Screen {
    fn show(&mut self, said: &Said) -> io::Result<()> {
        if !said.reasoning.is_empty() {
            let (dim, normal) = if self.dims { ("\x1b[2m", "\x1b[22m") } else { ("", "") };
            eprint!("{dim}{}{normal}", printable(&said.reasoning));
            self.is_thinking = true;
        }
        if !said.content.is_empty() && std::mem::take(&mut self.is_thinking) {
            eprint!("\n\n");
        }
        if io::stdout().is_terminal() { print(printable(&said.content)) } else { print(&said.content) }
    }
}

/// A model's text must not steer the terminal.
fn printable(text: &str) -> String {
    let is_code = |character: char| character.is_control() && !"\n\t".contains(character);
    text.replace('\r', "").replace(is_code, "\u{fffd}")
}

fn is_closed_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

/// Without quotes around the whole, as a terminal writes them around a file that is dropped on it.
fn unquoted(text: &str) -> &str {
    let inside = |quote: char| text.strip_prefix(quote)?.strip_suffix(quote).filter(|inside| !inside.contains(quote));
    inside('"').or(inside('\'')).unwrap_or(text)
}

/// The file that a command names. No shell has read it, so `~/` is expanded here, and so are the `\ ` that some terminals
/// write for the spaces of a file that is dropped on them.
fn path(command: &str, argument: &str) -> Result<PathBuf> {
    ensure!(!argument.is_empty(), "{command} needs the name of a file");
    let name = &unquoted(argument).replace("\\ ", " ");
    Ok(name.strip_prefix("~/").zip(dirs::home_dir()).map_or_else(|| name.into(), |(rest, home)| home.join(rest)))
}
