//! Resizing gives torchvision's bytes, and cropping takes a rectangle.

use hipc_image::{Bitmap, Filter, Size};

use crate::fixtures;

const FILTERS: [Filter; 3] = [Filter::Bilinear, Filter::Bicubic, Filter::Lanczos];

#[test]
fn every_filter_gives_the_reference_bytes() {
    let source = fixtures::ppm("resized/source.ppm");
    for filter in FILTERS {
        let prefix = format!("{filter:?}").to_lowercase();
        let mut names = fixtures::names("resized");
        names.retain(|name| name.starts_with(&prefix));
        assert!(!names.is_empty());
        for name in names {
            let expected = fixtures::ppm(&format!("resized/{name}"));
            assert_eq!(source.resized(expected.size, filter), expected, "{name}");
        }
    }
}

#[test]
fn the_same_size_is_a_copy() {
    let source = fixtures::ppm("resized/source.ppm");
    for filter in FILTERS {
        assert_eq!(source.resized(source.size, filter), source);
    }
}

#[test]
fn one_pixel_fills_any_size() {
    let pixel = Bitmap { size: Size { height: 1, width: 1 }, rgb: vec![0, 99, 255] };
    for filter in FILTERS {
        assert_eq!(pixel.resized(Size { height: 17, width: 33 }, filter).rgb, pixel.rgb.repeat(17 * 33));
        assert!(pixel.resized(Size { height: 0, width: 33 }, filter).rgb.is_empty());
    }
}

#[test]
fn a_crop_takes_its_rectangle_and_is_black_outside_the_image() {
    let source = Bitmap { size: Size { height: 2, width: 3 }, rgb: (1..=18).collect() };
    let size = Size { height: 2, width: 2 };
    assert_eq!(source.cropped(0, 1, size).rgb, [4, 5, 6, 7, 8, 9, 13, 14, 15, 16, 17, 18]);
    assert_eq!(source.cropped(1, 2, size).rgb, [16, 17, 18, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(source.cropped(0, 9, size).rgb, [0; 12]);
}
