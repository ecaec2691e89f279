//! Which elements of an array each rank has.

use std::ops::Range;

/// A list of indices, as runs of consecutive ones. An index may come twice.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Runs(Vec<Range<usize>>);

impl Runs {
    pub fn of(range: Range<usize>) -> Self {
        Self::from_iter([range])
    }

    pub fn push(&mut self, range: Range<usize>) {
        match self.0.last_mut() {
            _ if range.is_empty() => {}
            Some(last) if last.end == range.start => last.end = range.end,
            _ => self.0.push(range),
        }
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.0.iter().cloned()
    }

    pub fn indices(&self) -> impl Iterator<Item = usize> {
        self.ranges().flatten()
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(Range::len).sum()
    }

    /// The index at this place in the list.
    pub fn nth(&self, mut place: usize) -> usize {
        for range in &self.0 {
            if place < range.len() {
                return range.start + place;
            }
            place -= range.len();
        }
        panic!("the list is shorter")
    }

    /// Each of its indices once, in order.
    pub fn sorted(&self) -> Self {
        let mut ranges = self.0.clone();
        ranges.sort_by_key(|range| range.start);
        let mut sorted = Self::default();
        for range in ranges {
            let reached = sorted.0.last().map_or(0, |last| last.end);
            sorted.push(range.start.max(reached)..range.end);
        }
        sorted
    }

    /// Its indices within these bounds, counted from their start.
    pub fn within(&self, bounds: Range<usize>) -> Self {
        let clamp = |index: usize| index.clamp(bounds.start, bounds.end) - bounds.start;
        self.ranges().map(|range| clamp(range.start)..clamp(range.end)).collect()
    }

    pub fn shifted(&self, by: usize) -> Self {
        self.ranges().map(|range| range.start + by..range.end + by).collect()
    }

    /// Each index's remainder.
    pub fn modulo(&self, period: usize) -> Self {
        let mut remainders = Self::default();
        for Range { mut start, end } in self.ranges() {
            while start < end {
                let len = (period - start % period).min(end - start);
                remainders.push(start % period..start % period + len);
                start += len;
            }
        }
        remainders
    }

    /// The same indices in each of `count` arrays that lie `stride` apart.
    pub fn in_each(&self, count: usize, stride: usize) -> Self {
        (0..count).flat_map(|nth| self.shifted(nth * stride).0).collect()
    }

    /// Where each of its indices stands in `held`, which is sorted and has them all.
    pub fn places_in(&self, held: &Runs) -> Self {
        let mut before = vec![0];
        before.extend(held.0.iter().scan(0, |sum, range| {
            *sum += range.len();
            Some(*sum)
        }));
        let places = |wanted: Range<usize>| {
            let nth = held.0.partition_point(|range| range.end <= wanted.start);
            assert!(held.0[nth].start <= wanted.start && wanted.end <= held.0[nth].end, "a rank lacks what it reads");
            let start = before[nth] + wanted.start - held.0[nth].start;
            start..start + wanted.len()
        };
        self.ranges().map(places).collect()
    }

    /// A sorted list with as many further indices below `limit` as bring it to `count`. Those after its own come first.
    fn padded(&self, count: usize, limit: usize) -> Self {
        let lacking = count - self.count();
        let first = self.0.first().map_or(0, |range| range.start);
        let is_free = |index: &usize| !self.0.iter().any(|range| range.contains(index));
        let more = (first..limit).chain((0..first).rev()).filter(is_free).take(lacking);
        Self::from_iter(self.ranges().chain(more.map(|index| index..index + 1))).sorted()
    }
}

impl FromIterator<Range<usize>> for Runs {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(ranges: I) -> Self {
        let mut runs = Self::default();
        ranges.into_iter().for_each(|range| runs.push(range));
        runs
    }
}

/// A list of indices for each rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cut(pub Vec<Runs>);

impl Cut {
    /// Every rank has all of `len`.
    pub fn all(len: usize, ranks: usize) -> Self {
        Self(vec![Runs::of(0..len); ranks])
    }

    /// The length of the longest list.
    pub fn count(&self) -> usize {
        self.0.iter().map(Runs::count).max().unwrap_or(0)
    }

    pub fn map(&self, change: impl FnMut(&Runs) -> Runs) -> Self {
        Self(self.0.iter().map(change).collect())
    }

    pub fn zip(&self, other: &Cut, join: impl Fn(&Runs, &Runs) -> Runs) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(own, others)| join(own, others)).collect())
    }

    /// Each rank's list, and then its list in `other`.
    pub fn then(&self, other: &Cut) -> Self {
        self.zip(other, |own, others| own.ranges().chain(others.ranges()).collect())
    }

    /// What each rank has in either, sorted.
    pub fn union(&self, other: &Cut) -> Self {
        self.then(other).map(Runs::sorted)
    }

    /// The units of `width` elements that each rank touches, sorted.
    pub fn units(&self, width: usize) -> Self {
        let units = |range: Range<usize>| range.start / width..range.end.div_ceil(width);
        self.map(|runs| Runs::from_iter(runs.ranges().map(units)).sorted())
    }

    /// The elements of these units.
    pub fn elements(&self, width: usize) -> Self {
        self.map(|runs| runs.ranges().map(|range| range.start * width..range.end * width).collect())
    }

    /// All ranks run one tape, so each must have as many as any. The lists are sorted, and below `limit`.
    pub fn evened(&self, limit: usize) -> Self {
        let count = self.count();
        self.map(|runs| runs.padded(count, limit))
    }

    /// Whether some rank has each of `len` elements.
    pub fn covers(&self, len: usize) -> bool {
        Runs::from_iter(self.0.iter().flat_map(Runs::ranges)).sorted().count() == len
    }
}

/// An axis that is dealt out to the ranks. Where its units do not divide, some ranks hold one that another answers for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shares {
    /// As many for each rank.
    pub held: Vec<Range<usize>>,
    /// Within those. Each element is in one.
    pub counted: Vec<Range<usize>>,
}

impl Shares {
    /// Of `units` that each have `width` elements.
    pub fn even(units: usize, width: usize, ranks: usize) -> Self {
        let each = units.div_ceil(ranks);
        let start = |rank: usize| rank * units / ranks;
        let held =
            (0..ranks).map(|rank| start(rank).min(units - each)).map(|first| first * width..(first + each) * width);
        let counted = (0..ranks).map(|rank| start(rank) * width..start(rank + 1) * width);
        Self { held: held.collect(), counted: counted.collect() }
    }

    pub fn overlap(&self) -> bool {
        self.held != self.counted
    }

    pub fn cut(&self) -> Cut {
        Cut(self.held.iter().cloned().map(Runs::of).collect())
    }
}
