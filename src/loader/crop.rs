//! The boxes that samples are cut to: a random one for each position, or every box of a grid.

use smallvec::SmallVec;

use super::random::Key;
use crate::options::choice;

/// A length or a count for each cropped dimension.
pub type Point = SmallVec<[u64; 4]>;

/// The first pixel of a box along each cropped dimension. It is negative where the box begins before the data.
pub type Origin = SmallVec<[i64; 4]>;

choice! {
    /// What becomes of boxes at the edges of the data.
    Edges, "edges" {
        /// Where a grid's stride does not lead to the far edge, a last box ends there and overlaps the one before it.
        Shift = "shift",
        /// What lies beyond a grid's last whole stride is in no box.
        Drop = "drop",
        /// A grid keeps its stride until it covers the data, given boxes may lie anywhere, and a source may be smaller
        /// than the crop. What lies outside the data takes each field's `outside` value.
        Pad = "pad",
    }
}

/// The boxes that samples are cut to, in the crop's pixels. With no sizes, samples are whole.
#[derive(Debug, Clone, Default)]
pub struct Crop {
    pub sizes: Point,
    /// The strides of a grid. Without them each sample has one random box.
    pub strides: Option<Point>,
    pub edges: Edges,
    /// The lengths of the cropped dimensions: one entry for all positions, or one for each. A length is less than its
    /// size only with [`Edges::Pad`].
    pub extents: Vec<Point>,
    /// Origins are multiples of these numbers, so that they fall on a whole pixel of each field. An absent entry is 1.
    pub alignment: Point,
}

impl Crop {
    /// The lengths of the cropped dimensions at a position.
    pub fn extents_at(&self, position: u64) -> &Point {
        &self.extents[if self.extents.len() == 1 { 0 } else { position as usize }]
    }

    /// The number that origins are multiples of along a cropped dimension.
    pub fn alignment_of(&self, dimension: usize) -> u64 {
        self.alignment.get(dimension).copied().unwrap_or(1)
    }

    /// The greatest aligned origin of a box that stays inside the data, or 0 if no box does.
    fn last_origin(&self, position: u64, dimension: usize) -> u64 {
        let room = self.extents_at(position)[dimension].saturating_sub(self.sizes[dimension]);
        room - room % self.alignment_of(dimension)
    }

    /// How many boxes the grid has along each dimension. Without a grid the list is empty.
    pub fn grid(&self, position: u64) -> Point {
        let count = |(dimension, &stride): (usize, &u64)| match self.edges {
            Edges::Shift => self.last_origin(position, dimension).div_ceil(stride) + 1,
            Edges::Drop => self.last_origin(position, dimension) / stride + 1,
            Edges::Pad => {
                let extent = self.extents_at(position)[dimension];
                let covering = extent.saturating_sub(self.sizes[dimension]).div_ceil(stride) + 1;
                // With a stride longer than the box, the last covering box could lie wholly outside the data.
                covering.min(extent.div_ceil(stride)).max(1)
            }
        };
        self.strides.iter().flatten().enumerate().map(count).collect()
    }

    /// Whether there is a grid whose whole strides miss a far edge, so that `edges` matters.
    pub fn misses_an_edge(&self, position: u64) -> bool {
        let rooms =
            self.extents_at(position).iter().zip(&self.sizes).map(|(extent, size)| extent.saturating_sub(*size));
        rooms.zip(self.strides.iter().flatten()).any(|(room, stride)| room % stride != 0)
    }

    /// How many samples a position has.
    pub fn boxes(&self, position: u64) -> u64 {
        self.grid(position).into_iter().fold(1, u64::saturating_mul)
    }

    /// The origin of a position's box of this number. `key` places a random box.
    pub fn origin(&self, position: u64, mut number: u64, key: Key) -> Origin {
        let Some(strides) = &self.strides else {
            let random = |dimension: usize| {
                let alignment = self.alignment_of(dimension);
                let choices = self.last_origin(position, dimension) / alignment + 1;
                (key.with(dimension as u64).below(choices) * alignment) as i64
            };
            return (0..self.sizes.len()).map(random).collect();
        };
        let mut origin = Origin::from_elem(0, strides.len());
        for (dimension, count) in self.grid(position).into_iter().enumerate().rev() {
            let on_grid = (number % count).saturating_mul(strides[dimension]);
            let last = if self.edges == Edges::Pad { on_grid } else { self.last_origin(position, dimension) };
            origin[dimension] = on_grid.min(last) as i64;
            number /= count;
        }
        origin
    }
}
