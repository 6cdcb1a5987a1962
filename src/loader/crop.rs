//! The boxes that samples are cut to: a random one for each position, or every box of a grid.

use smallvec::SmallVec;

use super::random::Key;
use crate::options::choice;

/// A number for each cropped dimension.
pub type Point = SmallVec<[u64; 4]>;

choice! {
    /// What a grid of boxes does where its stride does not lead to the far edge.
    Edges, "edges" {
        /// A last box ends at the edge, and overlaps the one before it.
        Shift = "shift",
        /// What lies beyond the last whole stride is in no box.
        Drop = "drop",
    }
}

/// The boxes that samples are cut to. With no sizes, samples are whole.
#[derive(Debug, Clone, Default)]
pub struct Crop {
    pub sizes: Point,
    /// The strides of a grid. Without them each sample has one random box.
    pub strides: Option<Point>,
    pub edges: Edges,
    /// The lengths of the cropped dimensions: for all positions, or for each. None is less than its size.
    pub extents: Vec<Point>,
}

impl Crop {
    /// The lengths of the cropped dimensions at a position.
    pub fn extents_at(&self, position: u64) -> &Point {
        &self.extents[if self.extents.len() == 1 { 0 } else { position as usize }]
    }

    /// The greatest origin that a box can have along each dimension.
    fn last_origins(&self, position: u64) -> impl DoubleEndedIterator<Item = u64> + ExactSizeIterator {
        self.extents_at(position).iter().zip(&self.sizes).map(|(extent, size)| extent - size)
    }

    /// How many boxes the grid has along each dimension.
    pub fn grid(&self, position: u64) -> Point {
        let count = |(last, &stride): (u64, &u64)| match self.edges {
            Edges::Shift => last.div_ceil(stride) + 1,
            Edges::Drop => last / stride + 1,
        };
        self.last_origins(position).zip(self.strides.iter().flatten()).map(count).collect()
    }

    /// Whether there is a grid whose whole strides miss a far edge, so that `edges` matters.
    pub fn misses_an_edge(&self, position: u64) -> bool {
        self.last_origins(position).zip(self.strides.iter().flatten()).any(|(last, stride)| last % stride != 0)
    }

    /// How many samples a position has.
    pub fn boxes(&self, position: u64) -> u64 {
        self.grid(position).into_iter().fold(1, u64::saturating_mul)
    }

    /// Where a position's box of this number begins. `key` places a random box.
    pub fn origin(&self, position: u64, mut number: u64, key: Key) -> Point {
        let last_origins = self.last_origins(position);
        let Some(strides) = &self.strides else {
            return last_origins.zip(0..).map(|(last, axis)| key.with(axis).below(last + 1)).collect();
        };
        let mut origin = self.grid(position);
        for ((entry, stride), last) in origin.iter_mut().zip(strides).zip(last_origins).rev() {
            let count = *entry;
            *entry = (number % count).saturating_mul(*stride).min(last);
            number /= count;
        }
        origin
    }
}
