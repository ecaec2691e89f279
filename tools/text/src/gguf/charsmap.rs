//! Reads SentencePiece's table of replacements. The library indexes it unchecked, so a damaged one is refused here.
//!
//! The table is the size of a trie in bytes, the trie as a double array of 32-bit units, and the texts that it leads to.

use tokenizers::normalizers::Precompiled;

use crate::Error;
use crate::keys::Keys;

const KEY: &str = "tokenizer.ggml.precompiled_charsmap";
/// The children of a node are in one block of so many units, one for each byte.
const BLOCK: usize = 256;
/// Set in a unit that holds the offset of a text, and is no node.
const IS_VALUE: u32 = 1 << 31;
/// Set in a node at which a key ends.
const ENDS_KEY: u32 = 1 << 8;
/// Set in a node whose distance to its children is counted in blocks.
const IS_FAR: u32 = 1 << 9;

/// `None` if the file has no table.
pub(super) fn read(keys: Keys<'_>) -> Result<Option<Precompiled>, Error> {
    let items: Vec<i16> = keys.get(KEY)?.unwrap_or_default();
    if items.is_empty() {
        return Ok(None);
    }
    // Converters write bytes, signed or not.
    let bytes = Vec::from_iter(items.into_iter().map(|item| item as u8));
    check(&bytes).map_err(|cause| keys.error(KEY, format!("is damaged: {cause}")))?;
    Precompiled::from(&bytes).map(Some).map_err(|error| keys.error(KEY, error))
}

fn check(bytes: &[u8]) -> Result<(), &'static str> {
    const SHORT: &str = "it ends inside its trie";
    let size = u32::from_le_bytes(*bytes.first_chunk().ok_or(SHORT)?) as usize;
    let rest = &bytes[4..];
    let trie = rest.get(..size).ok_or(SHORT)?;
    let texts = std::str::from_utf8(&rest[size..]).map_err(|_| "its texts are not UTF-8")?;
    if size == 0 || !size.is_multiple_of(4 * BLOCK) {
        return Err("its trie is not made of whole blocks");
    }
    let units = Vec::from_iter(trie.as_chunks().0.iter().map(|&unit| u32::from_le_bytes(unit)));
    for (at, &unit) in units.iter().enumerate() {
        if at > 0 && unit & IS_VALUE != 0 {
            continue;
        }
        let scale = if unit & IS_FAR == 0 { 1 } else { BLOCK };
        let children = at ^ ((unit >> 10) as usize * scale);
        let value = units.get(children).ok_or("a node points past its trie")? & !IS_VALUE;
        if unit & ENDS_KEY != 0 && !texts.is_char_boundary(value as usize) {
            return Err("a key leads to none of its texts");
        }
    }
    Ok(())
}
