//! Packs a shard index into few bits, so that the cache holds the indexes of tens of millions of chunks.
//!
//! A shard's chunks have similar sizes, and often lie in order. So an entry is kept as how far its offset is from a
//! straight line, and its size from the least. Of the stored entry's sixteen bytes, that leaves two or three for small
//! chunks in order, about five for large ones in any order, and one bit for uncompressed ones in order.

use super::{ABSENT, IndexEntry};

#[derive(Debug)]
pub struct PackedIndex {
    /// A record for each entry, and a word to spare. A record's low bits are the size's code, which is 0 if the entry
    /// is absent.
    words: Box<[u64]>,
    record_bits: u32,
    size_bits: u32,
    least_size: u64,
    /// The line lies below every offset. Its arithmetic wraps, so that any entry, however damaged, comes back the same.
    first_offset: u64,
    slope: u64,
}

impl PackedIndex {
    /// Packs the entries, or returns `None` if a record would not fit a word.
    pub fn new(entries: &[IndexEntry]) -> Option<Self> {
        let present = || (0..entries.len()).filter(|&number| entries[number] != ABSENT);
        let slope = present().next().zip(present().next_back()).map_or(0, |(first, last)| {
            entries[last][0].saturating_sub(entries[first][0]) / (last - first).max(1) as u64
        });
        let off_line = |number: usize| entries[number][0].wrapping_sub(slope.wrapping_mul(number as u64)) as i64;
        let bounds = present().map(|number| (off_line(number), entries[number][1])).map(|both| (both, both));
        let ((lowest, least_size), (highest, most_size)) = bounds
            .reduce(|(low, high), (own, _)| {
                ((low.0.min(own.0), low.1.min(own.1)), (high.0.max(own.0), high.1.max(own.1)))
            })
            .unwrap_or_default();
        let bits = |most: u64| u64::BITS - most.leading_zeros();
        let size_bits = bits((most_size - least_size).checked_add(1)?);
        let record_bits = Some(size_bits + bits(highest.abs_diff(lowest))).filter(|&bits| bits < u64::BITS)?;

        let records = entries.iter().enumerate().map(|(number, entry)| match *entry {
            ABSENT => 0,
            [_, size] => (off_line(number).wrapping_sub(lowest) as u64) << size_bits | (size - least_size + 1),
        });
        let words = concatenated(records, record_bits);
        Some(Self { words, record_bits, size_bits, least_size, first_offset: lowest as u64, slope })
    }

    #[inline]
    pub fn get(&self, number: usize) -> IndexEntry {
        let at = number * self.record_bits as usize;
        let both = u128::from(self.words[at / 64 + 1]) << 64 | u128::from(self.words[at / 64]);
        let record = (both >> (at % 64)) as u64 & ((1 << self.record_bits) - 1);
        let line = self.first_offset.wrapping_add(self.slope.wrapping_mul(number as u64));
        match record & ((1 << self.size_bits) - 1) {
            0 => ABSENT,
            code => [line.wrapping_add(record >> self.size_bits), self.least_size + (code - 1)],
        }
    }

    /// The memory that the records take, in bytes.
    pub fn size(&self) -> usize {
        size_of_val(&*self.words)
    }
}

/// Lays records of `bits` bits, fewer than 64, end to end from the lowest bit on, and adds a word to spare.
fn concatenated(records: impl ExactSizeIterator<Item = u64>, bits: u32) -> Box<[u64]> {
    let mut words = Vec::with_capacity(records.len() * bits as usize / 64 + 2);
    let mut word = 0;
    let mut used = 0;
    for record in records {
        word |= record << used;
        used += bits;
        if used >= u64::BITS {
            words.push(word);
            used -= u64::BITS;
            word = record >> (bits - used);
        }
    }
    words.extend([word, 0]);
    words.into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Chunks of these sizes, one after the other.
    fn in_order(sizes: impl IntoIterator<Item = u64>) -> Vec<IndexEntry> {
        sizes.into_iter().scan(0, |end, size| Some([std::mem::replace(end, *end + size), size])).collect()
    }

    /// Numbers that lie close together, anywhere in the range and across its ends.
    fn column() -> impl Strategy<Value = Vec<u64>> {
        let base = prop_oneof![Just(0), Just(1 << 63), Just(u64::MAX), any::<u64>()];
        (base, 0..40u32, prop::collection::vec(any::<u64>(), 64), any::<u64>(), 0..64u32).prop_map(
            |(base, bits, noise, slope, shift)| {
                let line =
                    |number: u64| base.wrapping_add((slope >> shift >> 1).wrapping_mul(number * u64::from(shift % 2)));
                (0..).zip(noise).map(|(number, noise)| line(number).wrapping_sub(noise % (1 << bits))).collect()
            },
        )
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(2048))]

        #[test]
        fn every_entry_comes_back_as_it_was(offsets in column(), sizes in column(), absent: [u64; 2], len in 0..=64usize) {
            let entry = |at: usize| if (absent[0] & absent[1]) >> at & 1 == 1 { ABSENT } else { [offsets[at], sizes[at]] };
            let entries: Vec<IndexEntry> = (0..len).map(entry).collect();
            if let Some(packed) = PackedIndex::new(&entries) {
                prop_assert_eq!((0..len).map(|number| packed.get(number)).collect::<Vec<_>>(), entries);
            }
        }

        #[test]
        fn a_sound_shard_is_packed_in_any_order(
            entries in prop::collection::vec(1..1u64 << 24, 1..200).prop_map(in_order).prop_shuffle(),
        ) {
            let packed = PackedIndex::new(&entries).unwrap();
            prop_assert_eq!((0..entries.len()).map(|number| packed.get(number)).collect::<Vec<_>>(), entries);
        }
    }

    #[test]
    fn chunks_in_order_take_few_bits() {
        let bits = |entries: Vec<IndexEntry>| PackedIndex::new(&entries).unwrap().record_bits;
        assert_eq!(bits(in_order([4096; 10_000])), 1);
        assert_eq!(bits(vec![ABSENT; 10_000]), 1);
        assert!(bits(in_order((0..10_000).map(|number| 400 + number * number % 61))) <= 20);
    }

    #[test]
    fn damaged_entries_at_the_ends_of_the_range_come_back() {
        let widest = [[0, 1], [1 << 31, 1 << 30], [0, 1]];
        assert_eq!(PackedIndex::new(&widest).unwrap().record_bits, 63);
        for entries in [&[[u64::MAX, 5], [3, 7]][..], &[[0, u64::MAX], ABSENT], &[[1 << 63, 0]], &widest] {
            let packed = PackedIndex::new(entries).unwrap();
            assert_eq!((0..entries.len()).map(|number| packed.get(number)).collect::<Vec<_>>(), entries);
        }
    }

    #[test]
    fn entries_too_far_apart_are_refused() {
        assert!(PackedIndex::new(&[[0, 0], [0, u64::MAX]]).is_none());
        assert!(PackedIndex::new(&[[1 << 40, 1], [0, 1 << 40]]).is_none());
    }
}
