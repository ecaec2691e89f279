//! Importance matrices, in the GGUF form that GGML's quantizer reads.

const ALIGNMENT: usize = 32;

pub struct Entry<'a> {
    /// The weight's name in a GGUF file.
    pub name: String,
    /// For each expert, the sum of squares of each column.
    pub squares: &'a [f32],
    pub rows: &'a [i64],
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

pub fn file(entries: &[Entry], text: &str, windows: usize, window: usize) -> Vec<u8> {
    const U32: [u8; 4] = 4u32.to_le_bytes();
    const STRING: [u8; 4] = 8u32.to_le_bytes();
    const ARRAY: [u8; 4] = 9u32.to_le_bytes();
    const F32: [u8; 4] = 0u32.to_le_bytes();
    let keys = [
        ("general.type", [&STRING[..], &string("imatrix")].concat()),
        ("imatrix.datasets", [&ARRAY[..], &STRING, &1u64.to_le_bytes(), &string(text)].concat()),
        ("imatrix.chunk_count", [U32, (windows as u32).to_le_bytes()].concat()),
        ("imatrix.chunk_size", [U32, (window as u32).to_le_bytes()].concat()),
    ];
    let mut header = [
        &b"GGUF"[..],
        &3u32.to_le_bytes(),
        &(2 * entries.len() as u64).to_le_bytes(),
        &(keys.len() as u64).to_le_bytes(),
    ]
    .concat();
    header.extend(keys.into_iter().flat_map(|(name, value)| [string(name), value].concat()));
    let mut data = Vec::new();
    for entry in entries {
        for (suffix, values) in
            [("in_sum2", entry.squares), ("counts", &Vec::from_iter(entry.rows.iter().map(|&rows| rows as f32)))]
        {
            let [columns, experts, offset] = [values.len() / entry.rows.len(), entry.rows.len(), data.len()]
                .map(|number| (number as u64).to_le_bytes());
            header.extend(
                [
                    &string(&format!("{}.{suffix}", entry.name))[..],
                    &2u32.to_le_bytes(),
                    &columns,
                    &experts,
                    &F32,
                    &offset,
                ]
                .concat(),
            );
            data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
            data.resize(data.len().next_multiple_of(ALIGNMENT), 0);
        }
    }
    header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
    [header, data].concat()
}
