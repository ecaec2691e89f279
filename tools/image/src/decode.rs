//! From the bytes of a file to an upright RGB image.

use std::io::Cursor;
use std::panic::{UnwindSafe, catch_unwind};

use image::{ImageDecoder, ImageError, ImageReader, Limits};

use crate::bitmap::{Bitmap, Size};
use crate::colour::{self, Conversion};
use crate::container::{jpeg_is_whole, webp_is_whole};
use crate::error::{Cause, Error};
use crate::kind::Kind;
use crate::limits::{self, MOST_BYTES, MOST_DECODED_BYTES};
use crate::turn::Turn;

/// The last byte of a GIF file.
const GIF_TRAILER: u8 = b';';

/// The size of the upright image, from the header alone. It refuses what [`decode`] refuses for its size or its kind.
pub fn measure(file: &[u8]) -> Result<Size, Error> {
    let kind = Kind::of(file).map_err(Error)?;
    guarded(kind, || {
        let opened = Opened::new(file, kind)?;
        Ok(opened.turn.upright_size(opened.stored))
    })
}

/// The upright image, whose size is the one that [`measure`] gives. An animation gives its first frame.
pub fn decode(file: &[u8]) -> Result<Bitmap, Error> {
    let kind = Kind::of(file).map_err(Error)?;
    guarded(kind, || Opened::new(file, kind)?.read())
}

/// Runs a decoder. If a strange file makes it panic, that file is refused and the process lives on.
fn guarded<T>(kind: Kind, work: impl FnOnce() -> Result<T, Cause> + UnwindSafe) -> Result<T, Error> {
    match catch_unwind(work) {
        Ok(result) => result.map_err(Error),
        Err(_) => Err(Error(Cause::Damaged { kind, detail: "its decoder panicked".to_owned() })),
    }
}

/// A file whose header is read and within the limits.
struct Opened<'a> {
    file: &'a [u8],
    kind: Kind,
    decoder: Box<dyn ImageDecoder + 'a>,
    /// The size before the turn.
    stored: Size,
    conversion: Conversion,
    turn: Turn,
}

impl<'a> Opened<'a> {
    fn new(file: &'a [u8], kind: Kind) -> Result<Self, Cause> {
        if file.len() > MOST_BYTES {
            return Err(Cause::ManyBytes(file.len()));
        }
        let mut reader = ImageReader::with_format(Cursor::new(file), kind.format());
        if kind == Kind::Tiff {
            // This decoder counts the pixels against its allowance, where the others count only their own buffers.
            let mut allowance = Limits::no_limits();
            allowance.max_alloc = Some((MOST_DECODED_BYTES + MOST_BYTES) as u64);
            reader.limits(allowance);
        }
        let mut decoder = match reader.into_decoder() {
            Ok(decoder) => Box::new(decoder),
            Err(error) => return Err(explain(error, file, kind)),
        };

        let dimensions = decoder.dimensions();
        let stored = Size { height: dimensions.1 as usize, width: dimensions.0 as usize };
        let colours = decoder.color_type();
        limits::check(stored, colours.bytes_per_pixel().into())?;
        let Some(conversion) = colour::conversion(colours) else {
            return Err(Cause::Unsupported { kind, detail: format!("its colours are {colours:?}") });
        };
        let turn = Turn::of(file, kind, decoder.as_mut());
        Ok(Opened { file, kind, decoder, stored, conversion, turn })
    }

    fn read(self) -> Result<Bitmap, Cause> {
        if is_cut_short(self.file, self.kind) {
            return Err(Cause::Truncated(self.kind));
        }
        let mut samples = vec![0; self.decoder.total_bytes() as usize];
        self.decoder.read_image_boxed(&mut samples).map_err(|error| explain(error, self.file, self.kind))?;
        let rgb = (self.conversion)(samples);
        Ok(self.turn.upright(Bitmap { size: self.stored, rgb }))
    }
}

/// Why a decoder failed. Most of them report a missing end as some other damage.
fn explain(error: ImageError, file: &[u8], kind: Kind) -> Cause {
    let lacks_trailer = kind == Kind::Gif && file.last() != Some(&GIF_TRAILER);
    if lacks_trailer || is_cut_short(file, kind) {
        return Cause::Truncated(kind);
    }
    Cause::of_decoder(kind, error)
}

/// Whether the file has lost its end, for the kinds whose decoders may not notice.
fn is_cut_short(file: &[u8], kind: Kind) -> bool {
    match kind {
        Kind::Jpeg => !jpeg_is_whole(file),
        Kind::WebP => !webp_is_whole(file),
        Kind::Bmp | Kind::Gif | Kind::Png | Kind::Tiff => false,
    }
}
