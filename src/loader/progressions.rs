//! A list of positions that is held as arithmetic progressions, so that a range with any step takes constant memory.

use std::ops::Range;

/// The `len` numbers from `first` on, `step` apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Progression {
    pub first: i64,
    pub step: i64,
    pub len: u64,
}

impl From<Range<i64>> for Progression {
    fn from(range: Range<i64>) -> Self {
        Self::range(range.start, range.end, 1)
    }
}

impl Progression {
    /// Python's `range(start, stop, step)`. With a step of 0 it is empty.
    pub fn range(start: i64, stop: i64, step: i64) -> Self {
        let is_empty = step == 0 || (step > 0) != (stop > start);
        let len = if is_empty { 0 } else { stop.abs_diff(start).div_ceil(step.unsigned_abs()) };
        Self { first: start, step: if len > 1 { step } else { 1 }, len }
    }

    pub fn single(number: i64) -> Self {
        Self { first: number, step: 1, len: 1 }
    }

    #[inline]
    pub fn at(self, place: u64) -> i64 {
        // The product may wrap, but the sum is a number of the progression.
        self.first.wrapping_add(self.step.wrapping_mul(place as i64))
    }

    /// The last number of a progression that is not empty.
    pub fn last(self) -> i64 {
        self.at(self.len - 1)
    }

    /// The numbers at these places.
    pub fn slice(self, places: Range<u64>) -> Self {
        Self { first: self.at(places.start), step: self.step, len: places.end - places.start }
    }

    /// How many numbers of a progression that does not fall are less than `bound`.
    pub fn count_below(self, bound: i64) -> u64 {
        match self.step {
            _ if bound <= self.first => 0,
            0 => self.len,
            step => bound.abs_diff(self.first).div_ceil(step as u64).min(self.len),
        }
    }

    fn reversed(self) -> Self {
        Self { first: self.last(), step: -self.step, len: self.len }
    }

    /// The same numbers in rising order.
    pub fn rising(self) -> Self {
        if self.step < 0 { self.reversed() } else { self }
    }

    /// Applies `split`, which cuts a rising progression into pieces, and gives the pieces in this one's direction.
    pub fn split_rising(self, split: impl FnOnce(Self) -> Vec<Self>) -> Vec<Self> {
        let mut pieces = split(self.rising());
        pieces.retain(|piece| piece.len > 0);
        if self.step < 0 { pieces.into_iter().rev().map(Self::reversed).collect() } else { pieces }
    }

    /// The numbers as one range if they are consecutive, and otherwise as a range for each. None may be negative.
    pub fn ranges(self) -> impl Iterator<Item = Range<u64>> {
        let each = if self.step == 1 { self.len.max(1) } else { 1 };
        (0..self.len / each).map(move |place| self.at(place) as u64..self.at(place) as u64 + each)
    }
}

/// A list of positions. Equal lists have equal parts, however they were put together.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Progressions {
    /// Each progression is paired with the count of positions before it. No progression is empty.
    parts: Vec<(Progression, u64)>,
    len: u64,
}

impl Progressions {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn parts(&self) -> impl Iterator<Item = Progression> {
        self.parts.iter().map(|(part, _)| *part)
    }

    pub fn iter(&self) -> impl Iterator<Item = u64> {
        self.parts().flat_map(Progression::ranges).flatten()
    }

    /// The fewest ranges that give the positions in their order.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let mut pieces = self.parts().flat_map(Progression::ranges).peekable();
        std::iter::from_fn(move || {
            let mut range = pieces.next()?;
            while let Some(next) = pieces.next_if(|next| next.start == range.end) {
                range.end = next.end;
            }
            Some(range)
        })
    }

    /// The position at `place`.
    #[inline]
    pub fn at(&self, place: u64) -> u64 {
        let (part, before) = self.parts[self.parts.partition_point(|(_, before)| *before <= place) - 1];
        part.at(place - before) as u64
    }

    /// How many positions of a sorted list are less than `bound`.
    pub fn count_below(&self, bound: u64) -> u64 {
        let next = self.parts.partition_point(|(part, _)| (part.last() as u64) < bound);
        self.parts.get(next).map_or(self.len, |(part, before)| before + part.count_below(bound as i64))
    }

    /// The shortest range that holds every position.
    pub fn hull(&self) -> Range<u64> {
        let least = self.parts().map(|part| part.rising().first as u64).min();
        least.unwrap_or(0)..self.parts().map(|part| part.rising().last() as u64 + 1).max().unwrap_or(0)
    }

    /// Whether no position is less than the one before.
    pub fn is_sorted(&self) -> bool {
        self.parts().all(|part| part.step >= 0) && self.parts.is_sorted_by(|a, b| a.0.last() <= b.0.first)
    }

    /// The same positions in rising order, repeats included.
    pub fn sorted(&self) -> Self {
        // A pair may be a lone position and the first of a range that lies elsewhere, so it is sorted as two.
        let apart = |part: Progression| {
            let cut = u64::from(part.len == 2);
            [part.slice(0..cut), part.slice(cut..part.len)]
        };
        let mut parts: Vec<_> =
            self.parts().flat_map(apart).filter(|part| part.len > 0).map(Progression::rising).collect();
        parts.sort_unstable_by_key(|part| (part.first, part.last()));
        if parts.is_sorted_by(|a, b| a.last() <= b.first) {
            return parts.into_iter().collect();
        }
        let mut positions: Vec<u64> = self.iter().collect();
        positions.sort_unstable();
        positions.into_iter().map(|position| Progression::single(position as i64)).collect()
    }

    fn push(&mut self, position: i64) {
        match self.parts.last_mut() {
            Some((last, _)) if last.len == 1 => *last = Progression { step: position - last.first, len: 2, ..*last },
            Some((last, _)) if position - last.last() == last.step => last.len += 1,
            _ => self.parts.push((Progression::single(position), self.len)),
        }
        self.len = self.len.saturating_add(1);
    }
}

impl FromIterator<Progression> for Progressions {
    /// Joins progressions, none of whose numbers may be negative.
    fn from_iter<I: IntoIterator<Item = Progression>>(parts: I) -> Self {
        let mut list = Self::default();
        for part in parts {
            // After three positions, the list's last part has this one's step.
            let pushed = part.len.min(3);
            (0..pushed).for_each(|place| list.push(part.at(place)));
            if let Some((last, _)) = list.parts.last_mut() {
                last.len += part.len - pushed;
            }
            list.len = list.len.saturating_add(part.len - pushed);
        }
        list
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    #[test]
    fn long_ranges_sort_without_being_listed() {
        let long = 1 << 50;
        let parts = [Progression::range(2 * long, long, -3), Progression::single(0), (5..long).into()];
        let sorted = parts.into_iter().collect::<Progressions>().sorted();
        assert!(sorted.is_sorted());
        assert_eq!([0, 1, sorted.len() - 1].map(|place| sorted.at(place)), [0, 5, 2 * long as u64]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn progressions_act_as_the_list_of_their_positions(parts in vec((20..40i64, -3..4i64, 0..7u64), 0..6)) {
            let parts: Vec<_> = parts.into_iter().map(|(first, step, len)| Progression { first, step, len }).collect();
            let mut list: Vec<u64> = parts.iter().flat_map(|part| (0..part.len).map(|place| part.at(place) as u64)).collect();
            let held: Progressions = parts.into_iter().collect();
            prop_assert_eq!(&held, &list.iter().map(|&position| Progression::single(position as i64)).collect());
            prop_assert_eq!(&(0..held.len()).map(|place| held.at(place)).collect::<Vec<_>>(), &list);
            prop_assert_eq!(&held.ranges().flatten().collect::<Vec<_>>(), &list);
            prop_assert_eq!(held.ranges().count(), list.chunk_by(|a, b| a + 1 == *b).count());
            prop_assert_eq!(held.is_sorted(), list.is_sorted());
            list.sort_unstable();
            prop_assert_eq!(held.hull(), list.first().map_or(0..0, |&least| least..list[list.len() - 1] + 1));
            prop_assert_eq!(held.sorted().iter().collect::<Vec<_>>(), list);
        }
    }
}
