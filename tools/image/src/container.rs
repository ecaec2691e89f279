//! Walks over the chunks of a file, for what its decoder overlooks.

/// The bytes before the first chunk of a PNG file.
const PNG_SIGNATURE_BYTES: usize = 8;
/// The checksum that follows each chunk of a PNG file.
const PNG_CHECKSUM_BYTES: usize = 4;
/// The bytes before the first chunk of a WebP file.
const RIFF_HEADER_BYTES: usize = 12;

/// Whether a JPEG file reaches its end marker. The decoder would fill in what a shorter file lacks, and say nothing.
pub(crate) fn jpeg_is_whole(file: &[u8]) -> bool {
    let mut rest = file;
    while let Some(at) = rest.iter().position(|&byte| byte == 0xff) {
        rest = &rest[at + 1..];
        match *rest {
            [0xd9, ..] => return true,
            // A stuffed byte, padding, or a marker without a segment.
            [0x00..=0xbf | 0xd0..=0xd8 | 0xff, ..] => {}
            // A segment is skipped whole, since it may hold a thumbnail with an end marker of its own.
            [_, high, low, ..] => {
                let length = usize::from(u16::from_be_bytes([high, low]));
                rest = rest.get(1 + length..).unwrap_or_default();
            }
            _ => return false,
        }
    }
    false
}

/// The first chunk of this name in a PNG file. The decoder knows only those that come before the pixels.
pub(crate) fn png_chunk<'a>(file: &'a [u8], wanted: &[u8; 4]) -> Option<&'a [u8]> {
    let mut rest = file.get(PNG_SIGNATURE_BYTES..)?;
    loop {
        let length = u32::from_be_bytes(*rest.split_off(..4)?.first_chunk()?) as usize;
        let name = rest.split_off(..4)?;
        let body = rest.split_off(..length)?;
        if name == wanted {
            return Some(body);
        }
        rest = rest.get(PNG_CHECKSUM_BYTES..)?;
    }
}

/// The first chunk of this name in a WebP file. The decoder would allocate whatever length the chunk claims.
pub(crate) fn webp_chunk<'a>(file: &'a [u8], wanted: &[u8; 4]) -> Option<&'a [u8]> {
    let mut rest = file.get(RIFF_HEADER_BYTES..)?;
    loop {
        let name = rest.split_off(..4)?;
        let length = u32::from_le_bytes(*rest.split_off(..4)?.first_chunk()?) as usize;
        let body = rest.split_off(..length)?;
        if name == wanted {
            return Some(body);
        }
        // Chunks start at even offsets.
        rest = rest.get(length % 2..)?;
    }
}

/// Whether a WebP file is as long as its header says. The decoder of a lossy one accepts the loss of its last bytes.
pub(crate) fn webp_is_whole(file: &[u8]) -> bool {
    match file {
        [_, _, _, _, a, b, c, d, rest @ ..] => rest.len() >= u32::from_le_bytes([*a, *b, *c, *d]) as usize,
        _ => false,
    }
}
