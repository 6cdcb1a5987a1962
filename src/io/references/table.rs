//! A compact table of references, held in memory.
//!
//! A chunk's reference takes 20 bytes, or 28 in an array with absent chunks. Its key is not stored: keys that differ
//! only in their trailing numbers share a grid, and each URL is stored once.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::{FutureExt, future::BoxFuture};

use super::index::{ChunkPosition, Index, Reference, folders_of};
use crate::{
    error::{Result, bail, error},
    limits,
};

/// The bytes that a string costs as the key of a map, besides its text.
const KEY_OVERHEAD: usize = 80;

/// One reference, whose URL or inline bytes are in a [`Pool`].
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub struct Entry {
    offset: u64,
    /// The length of the range, or [`Self::WHOLE`].
    len: u64,
    /// The number of the URL, or [`Self::INLINE`] if the range is one of the pool's own bytes.
    url: u32,
}

impl Entry {
    const WHOLE: u64 = u64::MAX;
    const INLINE: u32 = u32::MAX;

    /// The entry of a key that has no value.
    pub const ABSENT: Self = Self { offset: 0, len: Self::WHOLE, url: Self::INLINE };

    /// A reference to all of the object whose URL has this number.
    pub fn whole(url: u32) -> Self {
        Self { offset: 0, len: Self::WHOLE, url }
    }

    /// A reference to a range of the object whose URL has this number.
    pub fn range(url: u32, offset: u64, len: u64) -> Result<Self> {
        checked_range(offset, len).map(|_| Self { offset, len, url })
    }
}

/// The range of `len` bytes from `offset` on, if a file can have it.
pub fn checked_range(offset: u64, len: u64) -> Result<Range<u64>> {
    let end = offset.checked_add(len).filter(|&end| end <= i64::MAX as u64);
    end.map(|end| offset..end).ok_or_else(|| error!(Metadata, "no file has {len} bytes from byte {offset} on"))
}

/// The URLs and the inline bytes that entries refer to.
pub struct Pool {
    urls: Vec<Arc<str>>,
    inline: Bytes,
}

impl Pool {
    /// The reference that an entry stands for, unless it is absent.
    pub fn reference(&self, entry: Entry) -> Option<Reference> {
        let range = (entry.len != Entry::WHOLE).then(|| entry.offset..entry.offset + entry.len);
        Some(match entry.url {
            Entry::INLINE => Reference::Inline(range.map(|it| self.inline.slice(it.start as usize..it.end as usize))?),
            url => Reference::Virtual { url: self.urls[url as usize].clone(), range, precondition: None },
        })
    }
}

/// Collects the URLs and the inline bytes of a [`Pool`].
#[derive(Default)]
pub struct PoolBuilder {
    urls: Vec<Arc<str>>,
    numbers: HashMap<Arc<str>, u32>,
    inline: Vec<u8>,
    bytes: usize,
}

impl PoolBuilder {
    /// The number of a URL, which is added if it is new.
    pub fn url(&mut self, url: &str) -> Result<u32> {
        if let Some(&number) = self.numbers.get(url) {
            return Ok(number);
        }
        self.charge(url.len() + KEY_OVERHEAD)?;
        let number = self.urls.len() as u32;
        self.urls.push(url.into());
        self.numbers.insert(self.urls[number as usize].clone(), number);
        Ok(number)
    }

    /// Stores a copy of `bytes`, and gives its entry.
    pub fn inline(&mut self, bytes: &[u8]) -> Result<Entry> {
        self.charge(bytes.len())?;
        let offset = self.inline.len() as u64;
        self.inline.extend_from_slice(bytes);
        Ok(Entry { offset, len: bytes.len() as u64, url: Entry::INLINE })
    }

    /// Replaces each URL for which `replace` gives another.
    pub fn replace_urls(&mut self, replace: impl Fn(&str) -> Result<Option<String>>) -> Result<()> {
        self.numbers.clear();
        for number in 0..self.urls.len() {
            if let Some(url) = replace(&self.urls[number])? {
                self.charge(url.len())?;
                self.urls[number] = url.into();
            }
        }
        Ok(())
    }

    /// Counts memory that the table is about to take, and fails past the limit.
    pub fn charge(&mut self, bytes: usize) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes as u64 > limits::REFERENCE_TABLE_BYTES {
            bail!(Limit, "its references take more than the limit of {} GiB", limits::REFERENCE_TABLE_BYTES >> 30);
        }
        Ok(())
    }

    /// The pool, and the bytes that were charged.
    pub fn finish(mut self) -> (Pool, usize) {
        self.inline.shrink_to_fit();
        (Pool { urls: self.urls, inline: self.inline.into() }, self.bytes)
    }
}

/// A key taken apart into its trailing numbers and what comes before them: `t/c/3/0` is `t/c/`, `/` and `[3, 0]`.
struct NumberedKey<'a> {
    stem: &'a str,
    separator: u8,
    position: ChunkPosition,
}

impl<'a> NumberedKey<'a> {
    /// Takes a key apart, if it ends in a number. No two keys give the same parts.
    fn parse(key: &'a str) -> Option<Self> {
        let separator = key.bytes().rfind(|byte| !byte.is_ascii_digit()).unwrap_or(b'/');
        let mut position = ChunkPosition::new();
        let mut stem = key;
        let mut rest = key;
        loop {
            let before = &rest[..rest.len() - rest.bytes().rev().take_while(u8::is_ascii_digit).count()];
            let digits = &rest[before.len()..];
            let stands_alone = matches!(before.as_bytes().last(), None | Some(b'/' | b'.'));
            let is_plain = stands_alone && (digits == "0" || !digits.starts_with('0'));
            let Some(number) = digits.parse().ok().filter(|_| is_plain) else { break };
            position.push(number);
            stem = before;
            if before.as_bytes().last() != Some(&separator) {
                break;
            }
            rest = &before[..before.len() - 1];
        }
        position.reverse();
        (!position.is_empty()).then_some(Self { stem, separator, position })
    }
}

/// The entries of the keys that share a stem, a separator and a count of numbers.
struct Grid {
    separator: u8,
    shape: Vec<u64>,
    /// The rising C-order number of each entry's position. It is empty if every position has an entry.
    numbers: Vec<u64>,
    entries: Vec<Entry>,
}

impl Grid {
    fn get(&self, position: &[u32]) -> Option<Entry> {
        let number = c_order_number(position, &self.shape)?;
        let row = if self.numbers.is_empty() { number as usize } else { self.numbers.binary_search(&number).ok()? };
        self.entries.get(row).copied()
    }
}

/// The number of a position within a grid of `shape`, counted in C order, unless it lies outside.
pub fn c_order_number(position: &[u32], shape: &[u64]) -> Option<u64> {
    let start = (position.len() == shape.len()).then_some(0u64)?;
    position.iter().zip(shape).try_fold(start, |number, (&at, &length)| {
        number.checked_mul(length)?.checked_add(Some(u64::from(at)).filter(|&at| at < length)?)
    })
}

/// The entries of a [`Grid`] in the order that they were added.
struct GridBuilder {
    separator: u8,
    /// One more than the highest number along each axis.
    shape: Vec<u64>,
    /// The entries' positions, one after another.
    positions: Vec<u32>,
    entries: Vec<Entry>,
}

impl GridBuilder {
    fn finish(self) -> Result<Grid> {
        let Self { separator, shape, positions, mut entries } = self;
        let size = shape.iter().try_fold(1u64, |size, &length| size.checked_mul(length));
        let size = size.ok_or_else(|| error!(Limit, "its keys span a grid of more than 2^64 chunks"))?;
        let mut numbers: Vec<u64> =
            positions.chunks(shape.len()).filter_map(|position| c_order_number(position, &shape)).collect();
        drop(positions);
        if !numbers.is_sorted_by(|a, b| a < b) {
            // Of two entries with one key the later counts, as in a Python dict. Reversed, it is the one that is kept.
            let mut rows: Vec<_> = numbers.into_iter().zip(entries).rev().collect();
            rows.sort_by_key(|&(number, _)| number);
            rows.dedup_by_key(|&mut (number, _)| number);
            (numbers, entries) = rows.into_iter().unzip();
        }
        if numbers.len() as u64 == size {
            numbers = Vec::new();
        }
        numbers.shrink_to_fit();
        entries.shrink_to_fit();
        Ok(Grid { separator, shape, numbers, entries })
    }
}

/// All references of a set.
pub struct Table {
    pool: Pool,
    /// The entries of keys that end in no number, such as those of metadata.
    named: BTreeMap<String, Entry>,
    /// The grids by their stem.
    grids: BTreeMap<String, Vec<Grid>>,
}

impl Table {
    /// The reference under `key`, unless the key is absent.
    pub fn get(&self, key: &str) -> Option<Reference> {
        self.pool.reference(match NumberedKey::parse(key) {
            None => *self.named.get(key)?,
            Some(NumberedKey { stem, separator, position }) => {
                self.grids.get(stem)?.iter().filter(|it| it.separator == separator).find_map(|it| it.get(&position))?
            }
        })
    }
}

impl Index for Table {
    fn find<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<Reference>>> {
        std::future::ready(Ok(self.get(key))).boxed()
    }

    fn folders(&self, prefix: &str) -> Vec<String> {
        folders_of(&self.named, prefix)
    }
}

/// Collects the references of a [`Table`].
#[derive(Default)]
pub struct TableBuilder {
    pub pool: PoolBuilder,
    named: BTreeMap<String, Entry>,
    grids: HashMap<String, Vec<GridBuilder>>,
}

impl TableBuilder {
    /// Adds an entry, which replaces an earlier one under the same key.
    pub fn insert(&mut self, key: &str, entry: Entry) -> Result<()> {
        let Some(NumberedKey { stem, separator, position }) = NumberedKey::parse(key) else {
            self.named.insert(key.to_owned(), entry);
            return self.pool.charge(key.len() + KEY_OVERHEAD);
        };
        self.pool.charge(size_of::<Entry>() + size_of_val(&position[..]))?;
        let grids = match self.grids.get_mut(stem) {
            Some(grids) => grids,
            None => {
                self.pool.charge(stem.len() + 8 * KEY_OVERHEAD)?;
                self.grids.entry(stem.to_owned()).or_default()
            }
        };
        let found = grids.iter().position(|grid| grid.separator == separator && grid.shape.len() == position.len());
        let number = found.unwrap_or_else(|| {
            let shape = vec![0; position.len()];
            grids.push(GridBuilder { separator, shape, positions: Vec::new(), entries: Vec::new() });
            grids.len() - 1
        });
        let grid = &mut grids[number];
        grid.shape.iter_mut().zip(&position).for_each(|(length, &at)| *length = (*length).max(u64::from(at) + 1));
        grid.positions.extend_from_slice(&position);
        grid.entries.push(entry);
        Ok(())
    }

    /// Sorts the grids, which takes a second for ten million references that came out of order.
    pub fn finish(self) -> Result<Table> {
        let finish = |(stem, grids): (String, Vec<GridBuilder>)| {
            Ok((stem, grids.into_iter().map(GridBuilder::finish).collect::<Result<_>>()?))
        };
        let grids = self.grids.into_iter().map(finish).collect::<Result<_>>()?;
        Ok(Table { pool: self.pool.finish().0, named: self.named, grids })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_table_answers_as_a_map_of_its_keys_does(keys in vec("[t012./]{1,6}", 1..40), others in vec("[t012./]{0,6}", 40)) {
            let mut builder = TableBuilder::default();
            let mut map = BTreeMap::new();
            for (number, key) in keys.iter().enumerate() {
                let entry = builder.pool.inline(&[number as u8]).unwrap();
                builder.insert(key, entry).unwrap();
                map.insert(key.clone(), Reference::Inline(vec![number as u8].into()));
            }
            let table = builder.finish().unwrap();
            for key in keys.iter().chain(&others) {
                prop_assert_eq!(table.get(key), map.get(key).cloned(), "{}", key);
            }
        }
    }
}
