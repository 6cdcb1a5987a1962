//! A view of decoded elements, in whatever arrangement decoding left them.

use super::{
    Isa,
    unshuffle::{self, Stores},
};
use crate::zarr::number::Scalar;

/// Decoded elements that assembly can copy from. They are numbered as in their chunk.
pub struct View<'a> {
    storage: ElementStorage<'a>,
    /// The size of an element in bytes.
    size: usize,
    /// The number of the first element that the view holds.
    first: usize,
}

#[allow(clippy::large_enum_variant, reason = "a view lives on the stack for one piece")]
enum ElementStorage<'a> {
    Plain(&'a [u8]),
    /// The elements are still shuffled, in one plane for each of their bytes.
    Planes([&'a [u8]; 16]),
    Constant(Scalar),
}

/// Evaluates `$work` with `$n` a constant equal to an element's size.
macro_rules! sized {
    ($size:expr, $n:ident => $work:expr) => {
        match $size {
            1 => {
                const $n: usize = 1;
                $work
            }
            2 => {
                const $n: usize = 2;
                $work
            }
            4 => {
                const $n: usize = 4;
                $work
            }
            8 => {
                const $n: usize = 8;
                $work
            }
            _ => {
                const $n: usize = 16;
                $work
            }
        }
    };
}
pub(super) use sized;

/// Splits shuffled elements of `size` bytes into their planes, which follow one another in `bytes`.
#[inline]
pub fn split_planes(bytes: &[u8], size: usize) -> [&[u8]; 16] {
    let mut planes = bytes.chunks(bytes.len() / size);
    std::array::from_fn(|_| planes.next().unwrap_or_default())
}

impl<'a> View<'a> {
    pub fn plain(bytes: &'a [u8], size: usize, first: usize) -> Self {
        Self { storage: ElementStorage::Plain(bytes), size, first }
    }

    pub fn planes(planes: [&'a [u8]; 16], size: usize, first: usize) -> Self {
        Self { storage: ElementStorage::Planes(planes), size, first }
    }

    /// A view of shuffled elements whose planes follow one another in `bytes`.
    pub fn shuffled(bytes: &'a [u8], size: usize, first: usize) -> Self {
        Self::planes(split_planes(bytes, size), size, first)
    }

    /// A view in which every element has the same value.
    pub fn constant(value: Scalar, size: usize) -> Self {
        Self { storage: ElementStorage::Constant(value), size, first: 0 }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Borrows `count` consecutive elements, if they lie in memory as plain values.
    #[inline]
    pub fn slice(&self, first: usize, count: usize) -> Option<&'a [u8]> {
        match self.storage {
            ElementStorage::Plain(bytes) => Some(&bytes[(first - self.first) * self.size..][..count * self.size]),
            _ => None,
        }
    }

    /// Fills `output` with consecutive elements.
    #[inline]
    pub fn copy(&self, isa: Isa, first: usize, output: &mut [u8], stores: Stores) {
        let first = first - self.first;
        match &self.storage {
            ElementStorage::Plain(bytes) => {
                unshuffle::copy(isa, &bytes[first * self.size..][..output.len()], output, stores)
            }
            ElementStorage::Planes(planes) => unshuffle::interleave(isa, &planes[..self.size], first, output, stores),
            ElementStorage::Constant(value) => {
                sized!(self.size, N => output.as_chunks_mut::<N>().0.fill(value.as_chunks().0[0]))
            }
        }
    }

    /// Does what [`Self::copy`] does for each of many short rows. It chooses how to copy only once, since that choice
    /// costs more than a row.
    #[inline]
    pub fn copy_rows<'b>(&self, isa: Isa, rows: impl Iterator<Item = (usize, &'b mut [u8])>) {
        let relative = |(first, output)| (first - self.first, output);
        match (&self.storage, self.size) {
            (ElementStorage::Planes(planes), 2) => unshuffle::interleave_rows::<2>(isa, planes, rows.map(relative)),
            (ElementStorage::Planes(planes), 4) => unshuffle::interleave_rows::<4>(isa, planes, rows.map(relative)),
            _ => rows.for_each(|(first, output)| self.copy(isa, first, output, Stores::Cached)),
        }
    }

    /// Fills `output` with the elements that `source` gives for 0, 1, 2 and so on.
    #[inline]
    pub fn gather(&self, source: impl Fn(usize) -> usize, output: &mut [u8]) {
        sized!(self.size, N => {
            let output = output.as_chunks_mut::<N>().0;
            match &self.storage {
                ElementStorage::Plain(bytes) => {
                    let elements = bytes.as_chunks().0;
                    output.iter_mut().enumerate().for_each(|(index, element)| *element = elements[source(index) - self.first]);
                }
                ElementStorage::Planes(planes) => output.iter_mut().enumerate().for_each(|(index, element)| {
                    let index = source(index) - self.first;
                    *element = std::array::from_fn(|byte| planes[byte][index]);
                }),
                ElementStorage::Constant(value) => output.fill(value.as_chunks().0[0]),
            }
        });
    }
}
