//! From a file's own colours to three bytes a pixel, by the rules of Pillow's `convert("RGB")`.

use image::ColorType;

use crate::bitmap::CHANNELS;

/// Turns the samples that a decoder wrote into RGB.
pub(crate) type Conversion = fn(Vec<u8>) -> Vec<u8>;

/// The conversion from these colours, if they are whole numbers. Alpha is dropped, which shows the colour under it.
pub(crate) fn conversion(colours: ColorType) -> Option<Conversion> {
    Some(match colours {
        ColorType::Rgb8 => |samples| samples,
        ColorType::Rgba8 => |samples| each(&samples, |[red, green, blue, _]| [red, green, blue]),
        ColorType::L8 => |samples| each(&samples, |[grey]| [grey; CHANNELS]),
        ColorType::La8 => |samples| each(&samples, |[grey, _]| [grey; CHANNELS]),
        ColorType::Rgb16 => |samples| each(&samples, high_bytes::<6>),
        ColorType::Rgba16 => |samples| each(&samples, high_bytes::<8>),
        ColorType::La16 => |samples| each(&samples, |pixel: [u8; 4]| [high_byte(&pixel, 0); CHANNELS]),
        // Pillow clips this one type, where it scales the others. So every value from 255 up is white.
        ColorType::L16 => |samples| each(&samples, |grey| [u16::from_ne_bytes(grey).min(255) as u8; CHANNELS]),
        _ => return None,
    })
}

fn each<const BYTES: usize>(samples: &[u8], convert: impl Fn([u8; BYTES]) -> [u8; CHANNELS]) -> Vec<u8> {
    let pixels: Vec<_> = samples.as_chunks().0.iter().map(|&pixel| convert(pixel)).collect();
    pixels.into_flattened()
}

fn high_bytes<const BYTES: usize>(pixel: [u8; BYTES]) -> [u8; CHANNELS] {
    std::array::from_fn(|channel| high_byte(&pixel, channel))
}

fn high_byte(pixel: &[u8], channel: usize) -> u8 {
    let sample = u16::from_ne_bytes(pixel.as_chunks().0[channel]);
    (sample >> 8) as u8
}
