//! The row table: all that differs between two runs of a tape. It is an array of 32-bit words.
//!
//! A [`Header`] is followed by one [`Row`] for each row, those that want logits first. Work that feeds only logits then
//! runs on a prefix of the rows, with no gather. Tokens, page tables and token sets follow; rows point to them by word offset.

macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $ty:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        pub struct $name { $($(#[$field_doc])* pub $field: $ty,)* }

        impl $name {
            /// Each field's name and type, from which a back end declares the struct in its own language.
            pub const FIELDS: &[(&str, &str)] = &[$((stringify!($field), stringify!($ty))),*];
            pub const WORDS: usize = Self::FIELDS.len();

            #[inline]
            pub fn read(words: &[u32]) -> Self {
                let mut at = 0;
                Self { $($field: { at += 1; $ty::from_ne_bytes(words[at - 1].to_ne_bytes()) },)* }
            }

            pub fn words(&self) -> [u32; Self::WORDS] {
                [$(u32::from_ne_bytes(self.$field.to_ne_bytes())),*]
            }
        }
    };
}

words! {
    /// The table's first words.
    Header {
        rows: u32,
        /// How many of the first rows want logits. In an encoder, how many rows are left after pooling.
        wanted: u32,
        /// How many sequences have rows. The rows of one are a *run*.
        runs: u32,
    }
}

words! {
    /// All that the kernels know of one token in one forward.
    Row {
        /// Where its token is. An earlier forward may yet have to sample it.
        token_at: u32,
        /// Where its sequence's page table starts. Rows of one sequence have the same value.
        pages: u32,
        position: u32,
        rope_position: u32,
        /// The position whose cache slot it writes, or [`NO_SLOT`].
        slot: u32,
        /// It sees the keys between these positions, as far back as a window allows.
        keys_start: u32,
        keys_end: u32,
        /// How many later rows an attention with `ahead` shows it: the rest of its block of drafts, its input or its picture.
        ahead: u32,
        /// Which sequence's states are its own.
        sequence: u32,
        /// Its place in its run, and the run's length. A run's rows follow each other from `run_first`, but for the last.
        run_index: u32,
        run_length: u32,
        run_first: u32,
        run_last: u32,
        /// In row `n` of the table, the first row of run `n`.
        nth_run: u32,
        /// How many positions a delta rule's matrices have taken in before the forward, and after it. Later ones are logged.
        taken_before: u32,
        taken_after: u32,
        /// Where the floats that the host has fetched for it start.
        fetched: u32,
        temperature: f32,
        /// 0 keeps every token.
        top_k: u32,
        top_p: f32,
        min_p: f32,
        penalty: f32,
        presence: f32,
        frequency: f32,
        seed_low: u32,
        seed_high: u32,
        /// The position whose noise it samples with.
        noise_position: u32,
        /// Where a later forward, or the host, looks for its sample.
        sample_at: u32,
        /// Where the set of tokens that take the penalty starts: one bit for each token.
        seen: u32,
        /// Likewise the tokens that are never sampled.
        banned: u32,
        /// Where the reply's count of each token starts: two to a word, the even token in the low half.
        counts: u32,
        /// Where the tentative tokens up to its own are, and how many. They take every penalty too.
        tentative_at: u32,
        tentative_count: u32,
        /// Where its logit biases start, or [`NO_BIASES`]: their count, then a token and a float for each, sorted by token.
        biases: u32,
    }
}

pub const NO_SLOT: u32 = u32::MAX;
pub const NO_BIASES: u32 = 0;
/// Sampled in place of a token when a logit is not finite.
pub const NOT_FINITE: u32 = u32::MAX;

/// The words of a row table.
#[derive(Clone, Copy)]
pub struct Table<'a>(pub &'a [u32]);

impl Table<'_> {
    pub const fn row_offset(row: usize) -> usize {
        Header::WORDS + row * Row::WORDS
    }

    pub fn header(self) -> Header {
        Header::read(self.0)
    }

    #[inline]
    pub fn row(self, row: usize) -> Row {
        Row::read(&self.0[Self::row_offset(row)..])
    }

    pub fn token(self, row: &Row) -> u32 {
        self.0[row.token_at as usize]
    }

    /// The page of `pool` that holds a sequence's `nth` run of positions. A page table has `pools` entries for each.
    pub fn page(self, row: &Row, nth: usize, pool: usize, pools: usize) -> usize {
        self.0[row.pages as usize + nth * pools + pool] as usize
    }
}

impl Row {
    /// The table's row for a place in this row's run.
    pub fn in_run(&self, index: usize) -> usize {
        if index + 1 == self.run_length as usize { self.run_last as usize } else { self.run_first as usize + index }
    }

    /// The entry that it writes, if any, of a cache that has one for `every` so many positions.
    pub fn entry(&self, every: usize) -> Option<usize> {
        let slot = self.slot as usize;
        (self.slot != NO_SLOT && (slot + 1).is_multiple_of(every)).then_some(slot / every)
    }

    /// The entries of such a cache that it sees. Up to `most_ahead` of them are later than its own.
    pub fn keys(&self, every: usize, window: Option<usize>, most_ahead: usize) -> std::ops::Range<usize> {
        let start = self.keys_start as usize / every;
        let end = self.keys_end as usize / every;
        let later = most_ahead.min(self.ahead as usize);
        window.map_or(start, |window| end.saturating_sub(window).max(start))..end + later
    }
}
