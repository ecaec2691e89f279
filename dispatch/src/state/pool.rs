//! Pages, which sequences share by count.

use hipc_ir::graph::Retention;

/// Pages of the caches that keep the same positions.
pub(super) struct Pool {
    pub window: Option<usize>,
    /// The positions that one page is for.
    pub span: usize,
    /// The page freed last is taken first, so memory that was never needed is never touched.
    free: Vec<u32>,
    /// How many sequences have each page.
    holders: Vec<u32>,
}

impl Pool {
    /// A page has so many `entries`.
    pub fn new(kept: Retention, entries: usize, pages: usize) -> Self {
        Self {
            window: kept.window,
            span: kept.every * entries,
            free: (0..pages as u32).rev().collect(),
            holders: vec![0; pages],
        }
    }

    pub fn pages(&self) -> usize {
        self.holders.len()
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    /// The first run of positions that is still needed once so many have been written.
    pub fn first_run(&self, written: usize) -> usize {
        let Some(window) = self.window else { return 0 };
        // The next row sees `window - 1` earlier keys. One more is kept, for a drafter that looks from one row back.
        written.saturating_sub(window) / self.span
    }

    pub fn take(&mut self) -> u32 {
        let page = self.free.pop().expect("the engine has checked that there is room");
        self.share(page);
        page
    }

    pub fn share(&mut self, page: u32) {
        self.holders[page as usize] += 1;
    }

    /// A page is free again once its last holder has given it back.
    pub fn give_back(&mut self, pages: impl Iterator<Item = u32>) {
        for page in pages {
            self.holders[page as usize] -= 1;
            if self.holders[page as usize] == 0 {
                self.free.push(page);
            }
        }
    }
}
