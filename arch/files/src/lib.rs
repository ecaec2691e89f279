//! The one way in which hipc opens its inputs, and the list of its temporary files.
//!
//! An error gives the cause alone. The caller puts the file's name before it.

mod input;
mod json;
mod temporary;

pub use input::{is_input, is_present, open, open_stream, protect, read_text};
pub use json::standard_json;
pub use temporary::{Temporary, remove_temporaries};
