//! Prompts and images from files and from stdin.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use hipc_runtime::{Image, Vision};

/// The name that stands for stdin.
pub const STDIN: &str = "-";
/// Far more than any context holds.
const LARGEST_PROMPT: u64 = 64 << 20;
/// Of a file with a text on each line.
const LARGEST_LIST: u64 = 1 << 30;

/// What a message calls a file, or stdin.
pub fn name_of(path: &Path) -> String {
    if path == Path::new(STDIN) { "stdin".into() } else { path.display().to_string() }
}

fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    Ok(if path == Path::new(STDIN) { Box::new(io::stdin()) } else { Box::new(hipc_files::open_stream(path)?) })
}

/// An image in a file or on stdin, as a tower takes it.
pub fn read_image(vision: &Vision, path: &Path) -> Result<Image> {
    let read = || {
        let mut file = Vec::new();
        // One byte more is enough for the decoder to refuse it.
        open(path)?.take(hipc_image::MOST_BYTES as u64 + 1).read_to_end(&mut file)?;
        vision.read(&file)
    };
    read().with_context(|| name_of(path))
}

/// A file's text, or stdin's, without what editors add: a byte-order mark, carriage returns and a final newline.
pub fn read_prompt(path: &Path) -> Result<String> {
    let name = name_of(path);
    let source = open(path).with_context(|| name.clone())?;
    let text = io::read_to_string(source.take(LARGEST_PROMPT + 1)).with_context(|| name.clone())?;
    ensure!(text.len() as u64 <= LARGEST_PROMPT, "{name}: a prompt has at most {LARGEST_PROMPT} bytes");
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    ensure!(!text.trim().is_empty(), "{name}: the prompt is empty");
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}

/// The lines of a file or of stdin, whichever of the three endings they have, without a byte-order mark or blank lines at the end.
pub fn read_lines(path: &Path) -> Result<Vec<String>> {
    let read = || {
        let mut bytes = Vec::new();
        open(path)?.take(LARGEST_LIST + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= LARGEST_LIST, "it has more than {LARGEST_LIST} bytes");
        let text = str::from_utf8(&bytes).map_err(|error| {
            let breaks = bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
            anyhow!("line {} is not UTF-8", breaks + 1)
        })?;
        let lines = text
            .trim_start_matches('\u{feff}')
            .lines()
            .flat_map(|line| line.strip_suffix('\r').unwrap_or(line).split('\r'));
        let mut lines = Vec::from_iter(lines.map(str::to_owned));
        while lines.pop_if(|last| last.trim().is_empty()).is_some() {}
        ensure!(!lines.is_empty(), "it has no text");
        Ok(lines)
    };
    read().with_context(|| name_of(path))
}

/// Whether text waits on stdin, in a pipe or a file. This neither waits for any nor takes any.
pub fn has_piped_text() -> bool {
    let stdin = io::stdin();
    let Ok(found) = stdin.as_fd().try_clone_to_owned().and_then(|own| std::fs::File::from(own).metadata()) else {
        return false;
    };
    let can_hold_text = found.is_file() || found.file_type().is_fifo() || found.file_type().is_socket();
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`, and is given a place for one.
    let answered = unsafe { libc::ioctl(libc::STDIN_FILENO, libc::FIONREAD, &mut bytes) } == 0;
    let was_read_by_name = hipc_files::is_input(Path::new("/dev/stdin"));
    can_hold_text && answered && bytes > 0 && !was_read_by_name
}
