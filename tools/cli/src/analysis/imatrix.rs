//! Importance matrices, in the GGUF form that GGML's quantizer reads.

const GGUF_VERSION: u32 = 3;
const ALIGNMENT: usize = 32;

// GGUF's codes for the type of a key's value.
const U32: u32 = 4;
const STRING: u32 = 8;
const ARRAY: u32 = 9;
/// GGUF's code for a tensor of f32.
const F32: u32 = 0;

/// What one weight read over the whole text.
pub struct Entry<'a> {
    /// The weight's name in a GGUF file.
    pub name: String,
    /// For each expert, the sum of squares of each column.
    pub squares: &'a [f32],
    /// For each expert, how many vectors those sums are over.
    pub rows: &'a [i64],
}

/// A GGUF file that is being written: its header so far, and the tensors' values that will follow it.
#[derive(Default)]
struct Writer {
    header: Vec<u8>,
    data: Vec<u8>,
}

impl Writer {
    fn u32(&mut self, number: u32) {
        self.header.extend(number.to_le_bytes());
    }

    /// A count, a length or an offset, all of which have 64 bits.
    fn size(&mut self, number: usize) {
        self.header.extend((number as u64).to_le_bytes());
    }

    fn string(&mut self, text: &str) {
        self.size(text.len());
        self.header.extend_from_slice(text.as_bytes());
    }

    /// Starts a key, whose value must be written next.
    fn key(&mut self, name: &str, kind: u32) {
        self.string(name);
        self.u32(kind);
    }

    /// A tensor with the same number of values for each expert.
    fn tensor(&mut self, name: &str, values: &[f32], experts: usize) {
        const AXES: u32 = 2;
        let offset = self.data.len();
        self.string(name);
        self.u32(AXES);
        self.size(values.len() / experts);
        self.size(experts);
        self.u32(F32);
        self.size(offset);
        self.data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        align(&mut self.data);
    }

    fn finish(mut self) -> Vec<u8> {
        align(&mut self.header);
        [self.header, self.data].concat()
    }
}

fn align(bytes: &mut Vec<u8>) {
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
}

/// The whole file, for the text named `text`, which was read in `windows` windows of `window` tokens.
pub fn file(entries: &[Entry], text: &str, windows: usize, window: usize) -> Vec<u8> {
    const TENSORS_PER_ENTRY: usize = 2;
    const KEYS: usize = 4;
    let mut writer = Writer::default();
    writer.header.extend_from_slice(b"GGUF");
    writer.u32(GGUF_VERSION);
    writer.size(TENSORS_PER_ENTRY * entries.len());
    writer.size(KEYS);

    writer.key("general.type", STRING);
    writer.string("imatrix");
    // An array of one string.
    writer.key("imatrix.datasets", ARRAY);
    writer.u32(STRING);
    writer.size(1);
    writer.string(text);
    writer.key("imatrix.chunk_count", U32);
    writer.u32(windows as u32);
    writer.key("imatrix.chunk_size", U32);
    writer.u32(window as u32);

    for entry in entries {
        let experts = entry.rows.len();
        let counts: Vec<f32> = entry.rows.iter().map(|&rows| rows as f32).collect();
        writer.tensor(&format!("{}.in_sum2", entry.name), entry.squares, experts);
        writer.tensor(&format!("{}.counts", entry.name), &counts, experts);
    }
    writer.finish()
}
