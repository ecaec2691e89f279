//! The one or two words that name a model: `[PROGRAM] WEIGHTS`.

use std::io::Read;
use std::path::Path;

use clap::error::ErrorKind;
use clap::{ArgMatches, Args, Command, Error, FromArgMatches};

/// A program and its weights.
#[derive(Clone)]
pub struct ModelName {
    pub program: String,
    pub weights: String,
}

/// Those, as they were typed.
#[derive(Args)]
struct Words {
    /// The weights: a folder, a safetensors or GGUF file, or a Hugging Face id or address, with `:Q8_0` to pick a GGUF file
    #[arg(value_name = "MODEL")]
    first: String,
    /// If this is given, MODEL is the program for these weights: a `.ron` file, a built-in program's name, or `auto`
    #[arg(value_name = "WEIGHTS")]
    second: Option<String>,
    /// Taken only to say what was probably meant.
    #[arg(hide = true)]
    rest: Vec<String>,
}

fn is_built_in(word: &str) -> bool {
    word == "auto" || hipc_programs::names().any(|name| name == word)
}

/// Whether a word that could be a program or weights is weights. A built-in program's name is not.
pub fn names_weights(word: &str) -> bool {
    let path = Path::new(word);
    if is_built_in(word) || word.ends_with(".ron") {
        return false;
    }
    if path.is_dir() || [".gguf", ".safetensors", ".json"].iter().any(|ending| word.ends_with(ending)) {
        return true;
    }
    // Some tools store GGUF files with no ending.
    let mut magic = [0; 4];
    let is_gguf = path.is_file() && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok();
    (is_gguf && magic == *b"GGUF") || (!hipc_files::is_present(path) && word.contains('/'))
}

fn is_program(word: &str) -> bool {
    !Path::new(word).is_dir() && (is_built_in(word) || word.ends_with(".ron")) && !is_sentence(word)
}

fn is_sentence(word: &str) -> bool {
    word.contains(' ') && !hipc_files::is_present(Path::new(word)) && !word.starts_with(['/', '.', '~'])
}

impl Words {
    fn into_name(self) -> Result<ModelName, Error> {
        let Self { first, second, rest } = self;
        let wrong = |message: String| Err(Error::raw(ErrorKind::UnknownArgument, message));
        let Some(second) = second else {
            if is_program(&first) {
                return wrong(format!(
                    "`{first}` is a program, so its <WEIGHTS> must follow; a model on the Hub is OWNER/NAME"
                ));
            }
            if is_sentence(&first) && !names_weights(&first) {
                return wrong(unexpected("MODEL", &[first]));
            }
            return Ok(ModelName { program: "auto".to_owned(), weights: first });
        };
        let is_there = |word: &str| hipc_files::is_present(Path::new(word));
        // A mistyped program is followed by weights, and gets its own message.
        let is_model = names_weights(&first) && (is_there(&first) || !(names_weights(&second) || is_there(&second)));
        if is_model && is_program(&second) {
            return wrong(format!("the program comes before its weights: {} {}", quoted(&second), quoted(&first)));
        }
        if is_model || (is_sentence(&second) && !names_weights(&second)) {
            let model = if is_program(&first) { "MODEL".to_owned() } else { quoted(&first) };
            return wrong(unexpected(&model, &[&[second], &rest[..]].concat()));
        }
        if !rest.is_empty() {
            return wrong(unexpected(&format!("{} {}", quoted(&first), quoted(&second)), &rest));
        }
        Ok(ModelName { program: first, weights: second })
    }
}

/// Words after a model are most often a question.
fn unexpected(model: &str, words: &[String]) -> String {
    let text = quoted(&words.join(" "));
    format!(
        "unexpected argument {text}: a model is named by its weights, or by a program and its weights\n\n  \
         tip: to ask a question, use: hipc run {model} -p {text}"
    )
}

/// As a shell would read it back.
fn quoted(word: &str) -> String {
    let is_plain =
        !word.is_empty() && word.chars().all(|character| character.is_alphanumeric() || "/._-:@".contains(character));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

impl FromArgMatches for ModelName {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        Words::from_arg_matches(matches)?.into_name()
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl Args for ModelName {
    fn augment_args(command: Command) -> Command {
        Words::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Words::augment_args_for_update(command)
    }
}
