//! Decoded elements, in whatever form decoding left them.

use super::{
    Isa,
    unshuffle::{self, Stores},
};
use crate::zarr::number::Scalar;

/// Elements are numbered as in their chunk.
pub struct View<'a> {
    form: Form<'a>,
    /// Bytes of an element.
    size: usize,
    /// The first element that the view holds.
    first: usize,
}

#[allow(clippy::large_enum_variant, reason = "a view lives on the stack for one piece")]
enum Form<'a> {
    Plain(&'a [u8]),
    /// One for each byte of an element.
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

impl<'a> View<'a> {
    pub fn plain(bytes: &'a [u8], size: usize, first: usize) -> Self {
        Self { form: Form::Plain(bytes), size, first }
    }

    pub fn planes(planes: [&'a [u8]; 16], size: usize, first: usize) -> Self {
        Self { form: Form::Planes(planes), size, first }
    }

    /// Planes that follow one another.
    pub fn shuffled(bytes: &'a [u8], size: usize, first: usize) -> Self {
        let mut planes = bytes.chunks(bytes.len() / size);
        Self::planes(std::array::from_fn(|_| planes.next().unwrap_or_default()), size, first)
    }

    /// The same value everywhere.
    pub fn constant(value: Scalar, size: usize) -> Self {
        Self { form: Form::Constant(value), size, first: 0 }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// `count` consecutive elements, if they exist as such.
    #[inline]
    pub fn slice(&self, first: usize, count: usize) -> Option<&'a [u8]> {
        match self.form {
            Form::Plain(bytes) => Some(&bytes[(first - self.first) * self.size..][..count * self.size]),
            _ => None,
        }
    }

    /// Fills `output` with consecutive elements.
    #[inline]
    pub fn copy(&self, isa: Isa, first: usize, output: &mut [u8], stores: Stores) {
        let first = first - self.first;
        match &self.form {
            Form::Plain(bytes) => unshuffle::copy(isa, &bytes[first * self.size..][..output.len()], output, stores),
            Form::Planes(planes) => unshuffle::interleave(isa, &planes[..self.size], first, output, stores),
            Form::Constant(value) => sized!(self.size, N => output.as_chunks_mut::<N>().0.fill(value.as_chunks().0[0])),
        }
    }

    /// As [`Self::copy`] for each of many short rows, for which choosing the way to copy would cost more than the copy.
    #[inline]
    pub fn copy_rows<'b>(&self, isa: Isa, rows: impl Iterator<Item = (usize, &'b mut [u8])>) {
        let relative = |(first, output)| (first - self.first, output);
        match (&self.form, self.size) {
            (Form::Planes(planes), 2) => unshuffle::interleave_rows::<2>(isa, planes, rows.map(relative)),
            (Form::Planes(planes), 4) => unshuffle::interleave_rows::<4>(isa, planes, rows.map(relative)),
            _ => rows.for_each(|(first, output)| self.copy(isa, first, output, Stores::Cached)),
        }
    }

    /// Fills `output` with the elements that `source` gives for 0, 1, 2 and so on.
    #[inline]
    pub fn gather(&self, source: impl Fn(usize) -> usize, output: &mut [u8]) {
        sized!(self.size, N => {
            let output = output.as_chunks_mut::<N>().0;
            match &self.form {
                Form::Plain(bytes) => {
                    let elements = bytes.as_chunks().0;
                    output.iter_mut().enumerate().for_each(|(index, element)| *element = elements[source(index) - self.first]);
                }
                Form::Planes(planes) => output.iter_mut().enumerate().for_each(|(index, element)| {
                    let index = source(index) - self.first;
                    *element = std::array::from_fn(|byte| planes[byte][index]);
                }),
                Form::Constant(value) => output.fill(value.as_chunks().0[0]),
            }
        });
    }
}
