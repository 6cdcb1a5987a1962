//! Placements, each of which maps a box of one decoded chunk to an output.

use std::{
    ops::{Add, Mul, Range},
    sync::Arc,
};

use smallvec::SmallVec;

/// A position or a distance, in each of the three spaces that assembly walks together. All three count elements.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Offsets {
    /// The offset in the decoded chunk.
    pub source: i64,
    /// The offset in the output.
    pub output: i64,
    /// The offset in the normalisation table.
    pub stats: i64,
}

/// One dimension of a box. Along it, `source` starts at 0 and rises strictly.
#[derive(Debug, Clone, PartialEq)]
pub enum Axis {
    /// Neighbours are `step` apart.
    Strided { len: usize, step: Offsets },
    /// Each index has its own distance from the first.
    Listed(Arc<[Offsets]>),
}

/// A box of chunk elements, and their places in the output.
///
/// The elements are numbered in C order, which is also the order of their offsets in the chunk. So the elements in any
/// one part of the chunk, such as a Blosc block, are one range of *element numbers*, which [`Self::within`] finds.
///
/// The one exception is a fill: its `source` never moves, so it repeats a single element.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Placement {
    /// The number of the request's target that the elements go to.
    pub target: u32,
    /// The offsets of the first element.
    pub base: Offsets,
    /// The axes, slowest first. Each has at least two elements, so a placement of one element has no axis.
    pub axes: SmallVec<[Axis; 2]>,
}

impl Add for Offsets {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self { source: self.source + other.source, output: self.output + other.output, stats: self.stats + other.stats }
    }
}

impl Mul<usize> for Offsets {
    type Output = Self;

    #[inline]
    fn mul(self, times: usize) -> Self {
        let times = times as i64;
        Self { source: self.source * times, output: self.output * times, stats: self.stats * times }
    }
}

impl Axis {
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Strided { len, .. } => *len,
            Self::Listed(table) => table.len(),
        }
    }

    #[inline]
    pub fn at(&self, index: usize) -> Offsets {
        match self {
            Self::Strided { step, .. } => *step * index,
            Self::Listed(table) => table[index],
        }
    }

    /// The last index whose `source` is at most the given one, which must not be negative.
    #[inline]
    fn floor(&self, source: i64) -> usize {
        match self {
            Self::Strided { len, step } => ((source / step.source) as usize).min(len - 1),
            Self::Listed(table) => table.partition_point(|entry| entry.source <= source) - 1,
        }
    }
}

impl Placement {
    /// Adds a faster axis, merging it with the one before where the two make a single stride.
    #[inline]
    pub fn push(&mut self, axis: Axis) {
        match (self.axes.last_mut(), axis) {
            (_, axis) if axis.len() == 1 => {}
            (Some(Axis::Strided { len: outer_len, step: outer }), Axis::Strided { len, step })
                if *outer == step * len =>
            {
                (*outer_len, *outer) = (*outer_len * len, step);
            }
            (_, axis) => self.axes.push(axis),
        }
    }

    /// How many elements there are.
    #[inline]
    pub fn len(&self) -> usize {
        self.axes.iter().map(Axis::len).product()
    }

    /// The offsets of the element of this number.
    pub fn element(&self, mut number: usize) -> Offsets {
        self.axes.iter().rev().fold(self.base, |sum, axis| {
            let index = number % axis.len();
            number /= axis.len();
            sum + axis.at(index)
        })
    }

    /// The range of the chunk from the first element that is taken to the last.
    #[inline]
    pub fn hull(&self) -> Range<usize> {
        let span: i64 = self.axes.iter().map(|axis| axis.at(axis.len() - 1).source).sum();
        self.base.source as usize..(self.base.source + span + 1) as usize
    }

    /// The numbers of the elements that come from this part of the chunk.
    #[inline]
    pub fn within(&self, part: &Range<usize>) -> Range<usize> {
        let hull = self.hull();
        let first = if part.start <= hull.start { 0 } else { self.before(part.start) };
        first..if part.end >= hull.end { self.len() } else { self.before(part.end) }
    }

    /// How many of the placement's elements lie before this offset of the chunk.
    fn before(&self, source: usize) -> usize {
        let mut rest = source as i64 - self.base.source;
        if rest <= 0 {
            return 0;
        }
        let mut number = 0;
        for axis in &self.axes {
            let index = axis.floor(rest);
            rest -= axis.at(index).source;
            number = number * axis.len() + index;
        }
        number + usize::from(rest > 0)
    }

    /// Whether the elements are consecutive both in the chunk and in the output.
    #[inline]
    pub fn is_run(&self) -> bool {
        matches!(self.axes[..], [] | [Axis::Strided { step: Offsets { source: 1, output: 1, .. }, .. }])
    }

    /// Cuts a range of element numbers into the fewest boxes, and visits each as a range along every axis.
    pub fn boxes(&self, numbers: Range<usize>, mut visit: impl FnMut(&[Range<usize>])) {
        let mut ranges: SmallVec<[Range<usize>; 4]> = self.axes.iter().map(|axis| 0..axis.len()).collect();
        if numbers.len() == self.len() {
            return visit(&ranges);
        }
        let mut next = numbers.start;
        while next < numbers.end {
            // The faster axes are taken whole while `next` is at their start and they fit. The next is taken in
            // part, and the slower ones stand still.
            let mut rest = next;
            let mut taken = 1;
            let mut whole = true;
            for (range, axis) in ranges.iter_mut().zip(&self.axes).rev() {
                let index = rest % axis.len();
                rest /= axis.len();
                let count = if whole { (axis.len() - index).min((numbers.end - next) / taken) } else { 1 };
                *range = index..index + count;
                taken *= count;
                whole &= count == axis.len();
            }
            visit(&ranges);
            next += taken;
        }
    }
}
