//! Sound files give the pixels of transformers' `load_image`.

use hipc_image::{decode, measure};

use crate::fixtures;

#[test]
fn every_form_of_file_gives_the_reference_pixels() {
    for name in fixtures::names("files") {
        let file = fixtures::file(&name);
        let expected = fixtures::ppm(&format!("decoded/{name}.ppm"));
        assert_eq!(measure(&file).unwrap(), expected.size, "{name}");
        assert_eq!(decode(&file).unwrap(), expected, "{name}");
    }
}

#[test]
fn damaged_exif_data_leaves_the_image_as_it_is_stored() {
    let mut file = fixtures::file("turn.jpg");
    let label = file.windows(4).position(|bytes| bytes == b"Exif").unwrap();
    file[label + 6..][..8].fill(0xee);
    assert_eq!(decode(&file).unwrap(), fixtures::ppm("decoded/chroma-420.jpg.ppm"));
}
