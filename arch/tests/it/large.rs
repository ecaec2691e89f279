//! Offsets past 32 bits, in sparse files.

use std::fs::OpenOptions;
use std::io::{Seek, SeekFrom, Write};

use half::{bf16, f16};
use hipc_ir::TensorId;
use hipc_ir::format::Row;
use serde_json::json;

use crate::common::{MATRIX, bind, config, keys};
use crate::write::{Tensor, checkpoint};

const ROWS: usize = 1 << 19;
const COLUMNS: usize = 8960;

#[test]
fn the_last_row_of_a_huge_table_is_read_right() {
    let marks: Vec<u8> = (0..COLUMNS).map(|column| (column % 101) as u8 + 1).collect();
    let floats: Vec<_> = marks.iter().flat_map(|&mark| bf16::from_f32(f32::from(mark)).to_le_bytes()).collect();
    let blocks: Vec<_> = marks.chunks(32).flat_map(|codes| [&f16::ONE.to_le_bytes()[..], codes].concat()).collect();
    let cases = [
        (config(ROWS, COLUMNS, json!({})), "model.safetensors", "BF16", floats),
        (keys(ROWS, COLUMNS), "model.gguf", "Q8_0", blocks),
    ];
    for (config, name, dtype, last_row) in cases {
        let table = Tensor::new("w.weight", dtype, &[ROWS, COLUMNS], Vec::new());
        let hole = (table.size() - last_row.len()) as i64;
        assert!(hole > 1 << 32);
        let folder = checkpoint(&config, &[table]);
        let mut file = OpenOptions::new().write(true).open(folder.path().join(name)).unwrap();
        file.seek(SeekFrom::End(hole)).unwrap();
        file.write_all(&last_row).unwrap();

        let model = bind(MATRIX, folder.path()).unwrap();
        let read = |row: usize| {
            let mut values = vec![f32::NAN; COLUMNS];
            model.weights.dequantize(TensorId(0), row, &mut Row::default(), &mut values);
            model.weights.release(TensorId(0), row..row + 1);
            values
        };
        assert_eq!(read(ROWS - 2), [0.0; COLUMNS], "{dtype}");
        assert_eq!(read(ROWS - 1), marks.iter().copied().map(f32::from).collect::<Vec<_>>(), "{dtype}");
    }
}
