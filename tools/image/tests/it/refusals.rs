//! Files that are foreign, oversized or damaged get an error that says why.

use hipc_image::{MOST_BYTES, Size, decode, measure};

use crate::fixtures;

/// The message with which both `measure` and `decode` refuse a file.
fn refusal(file: &[u8]) -> String {
    let message = measure(file).unwrap_err().to_string();
    assert_eq!(decode(file).unwrap_err().to_string(), message);
    message
}

/// A tiny JPEG whose header claims another size.
fn jpeg_claiming(size: Size) -> Vec<u8> {
    let mut file = fixtures::file("chroma-420.jpg");
    let frame = file.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    file[frame + 5..][..2].copy_from_slice(&(size.height as u16).to_be_bytes());
    file[frame + 7..][..2].copy_from_slice(&(size.width as u16).to_be_bytes());
    file
}

/// A tiny PNG whose header claims another size.
fn png_claiming(name: &str, size: Size) -> Vec<u8> {
    let mut file = fixtures::file(name);
    file[16..20].copy_from_slice(&(size.width as u32).to_be_bytes());
    file[20..24].copy_from_slice(&(size.height as u32).to_be_bytes());
    let checksum = crc32(&file[12..29]);
    file[29..33].copy_from_slice(&checksum.to_be_bytes());
    file
}

fn crc32(bytes: &[u8]) -> u32 {
    let mut crc = u32::MAX;
    for &byte in bytes {
        crc ^= u32::from(byte);
        for _ in 0..8 {
            crc = (crc >> 1) ^ ((crc & 1) * 0xedb8_8320);
        }
    }
    !crc
}

#[test]
fn other_formats_are_named() {
    assert_eq!(refusal(b""), "the file is empty");
    assert_eq!(refusal(b"some text"), "the file is not a PNG, JPEG, WebP, GIF, BMP or TIFF image");
    assert_eq!(refusal(b"%PDF-1.7"), "PDF files cannot be read as images: convert this one to PNG or JPEG");
    assert!(refusal(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic").starts_with("HEIC files"));
    assert!(refusal(b"\0\0\0\x18ftypavif\0\0\0\0mif1miaf").starts_with("AVIF files"));
    assert!(refusal(b"\0\0\0\x14ftypisom\0\0\0\0mp41").starts_with("MP4"));
    assert!(refusal(b"<?xml version=\"1.0\"?>\n<svg/>").starts_with("SVG files"));
    assert!(refusal(b"<!DOCTYPE html><html><svg/>").starts_with("HTML files"));
}

#[test]
fn the_photos_of_phones_are_within_the_limits() {
    for size in [Size { height: 6000, width: 8000 }, Size { height: 12240, width: 16320 }] {
        assert_eq!(measure(&jpeg_claiming(size)).unwrap(), size);
    }
    let size = Size { height: 9000, width: 12000 };
    assert_eq!(measure(&png_claiming("rgba-16.png", size)).unwrap(), size);
}

#[test]
fn an_oversized_image_is_refused_from_its_header() {
    let huge = Size { height: 50_000, width: 60_000 };
    let message = "the image is 60000 x 50000 pixels, and may have 200 megapixels at most: scale it down";
    assert_eq!(refusal(&jpeg_claiming(huge)), message);
    assert_eq!(refusal(&png_claiming("rgb.png", huge)), message);

    let deep = png_claiming("rgba-16.png", Size { height: 12_000, width: 12_000 });
    assert!(refusal(&deep).contains("134 megapixels at most"));
    let thin = png_claiming("rgb.png", Size { height: 1, width: 1_000_000 });
    assert!(refusal(&thin).contains("a side may have 65535 at most"));
    let widest = png_claiming("rgb.png", Size { height: i32::MAX as usize, width: i32::MAX as usize });
    assert!(refusal(&widest).contains("too large"));
}

#[test]
fn an_oversized_file_is_refused() {
    let mut file = vec![0; MOST_BYTES + 1];
    file[..4].copy_from_slice(b"\x89PNG");
    assert_eq!(refusal(&file), "the file has 268435457 bytes, and an image may have 256 MiB at most");
}

#[test]
fn a_file_that_is_cut_short_says_so() {
    for name in ["rgb.png", "thumbnail.jpg", "progressive.jpg", "lossy.webp", "rgb.bmp", "transparent.gif", "turn.tiff"]
    {
        let file = fixtures::file(name);
        let message = decode(&file[..file.len() * 3 / 4]).unwrap_err().to_string();
        assert!(message.ends_with("file is cut short"), "{name}: {message}");
    }
}

#[test]
fn no_cut_gives_wrong_pixels() {
    for name in fixtures::names("files") {
        // The cut may take the turn with it.
        if name == "turn-after-pixels.png" {
            continue;
        }
        let file = fixtures::file(&name);
        let whole = decode(&file).unwrap();
        for length in 0..file.len() {
            if let Ok(bitmap) = decode(&file[..length]) {
                assert_eq!(bitmap, whole, "{name}, cut to {length} bytes");
            }
        }
    }
}

#[test]
fn corrupt_files_never_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    for name in fixtures::names("files") {
        let sound = fixtures::file(&name);
        for round in 0..400 {
            let mut file = sound.clone();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..file.len());
                match random.u8(..5) {
                    0 => file[at] = 0,
                    1 => file[at] = 0xff,
                    2 => file[at] ^= 1 << random.u8(..8),
                    3 => file.insert(at, random.u8(..)),
                    _ => file[at] = random.u8(..),
                }
            }
            let measured = measure(&file).ok();
            // A size that is huge but allowed only makes the test slow.
            if measured.is_some_and(|size| size.height * size.width > 1 << 20) {
                continue;
            }
            match decode(&file) {
                Ok(bitmap) => {
                    assert_eq!(Some(bitmap.size), measured, "{name}, round {round}");
                    assert_eq!(bitmap.rgb.len(), bitmap.size.height * bitmap.size.width * 3);
                }
                Err(error) => assert!(!error.to_string().contains("panicked"), "{name}, round {round}"),
            }
        }
    }
}
