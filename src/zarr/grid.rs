//! Chunk grids, which say where chunks begin and end along each dimension.

use std::{ops::Range, sync::Arc};

use serde_json::Value;
use zarrs::array::ChunkGrid;

use super::{document, extension::Extension};
use crate::{
    error::{Result, bail, error},
    limits,
};

/// The chunks along one dimension. The last may reach beyond the array, and is stored whole.
#[derive(Debug, Clone, PartialEq)]
pub enum Cells {
    /// Every chunk has this length.
    Regular(u64),
    /// The start of each chunk, followed by the end of the last.
    Edges(Arc<[u64]>),
}

impl Cells {
    /// Returns the number of the chunk that holds `index`, and the indices that the chunk spans.
    #[inline]
    pub fn locate(&self, index: u64) -> (u64, Range<u64>) {
        match self {
            Self::Regular(length) => {
                let cell = index / length;
                (cell, cell * length..(cell + 1) * length)
            }
            Self::Edges(edges) => {
                let cell = edges.partition_point(|&edge| edge <= index) - 1;
                (cell as u64, edges[cell]..edges[cell + 1])
            }
        }
    }

    /// Returns the number of chunks in a dimension of this length.
    pub fn count(&self, length: u64) -> u64 {
        length.checked_sub(1).map_or(0, |last| self.locate(last).0 + 1)
    }

    pub fn length(&self, cell: u64) -> u64 {
        match self {
            Self::Regular(length) => *length,
            Self::Edges(edges) => edges[cell as usize + 1] - edges[cell as usize],
        }
    }

    pub fn longest(&self) -> u64 {
        match self {
            Self::Regular(length) => *length,
            Self::Edges(edges) => edges.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(1),
        }
    }
}

/// Makes the grid of chunks that all have one shape. A chunk length of 0 is allowed only where the array's length is 0
/// too.
pub fn regular(shape: &[u64], chunks: &[u64]) -> Result<Vec<Cells>> {
    let fits = |(&length, &chunk): (&u64, &u64)| (chunk > 0 || length == 0) && chunk <= i64::MAX as u64;
    if chunks.len() != shape.len() || !shape.iter().zip(chunks).all(fits) {
        bail!(Metadata, "the chunk shape {chunks:?} does not fit the shape {shape:?}");
    }
    Ok(chunks.iter().map(|&length| Cells::Regular(length.max(1))).collect())
}

/// Parses a v3 `chunk_grid`. zarrs computes the edges of any grid that is not regular.
pub fn from_v3(shape: &[u64], declared: &Value) -> Result<Vec<Cells>> {
    let extension = Extension::from_v3(declared)?;
    let Extension { name, configuration, .. } = &extension;
    if *name == "regular" {
        extension.check_options(&["chunk_shape"])?;
        return regular(shape, &document::whole_numbers(configuration, "chunk_shape")?);
    }
    if shape.contains(&0) {
        return regular(shape, shape);
    }
    let too_many = || error!(Limit, "the chunk grid has more than the limit of {} uneven chunks", limits::GRID_EDGES);
    // zarrs expands every run of a rectilinear grid, which is a length and a count, so the counts are checked first.
    let runs = configuration.get("chunk_shapes").and_then(Value::as_array).into_iter().flatten();
    let counts = runs.filter_map(Value::as_array).flatten().filter_map(|run| document::whole(run.get(1)?));
    if counts.fold(0, u64::saturating_add) > limits::GRID_EDGES {
        return Err(too_many());
    }
    // zarrs also adds up the lengths without checking for overflow.
    if document::numbers_within(declared).into_iter().any(|length| length > limits::CHUNK_BYTES) {
        bail!(Limit, "a chunk of the grid passes the limit of {} GiB", limits::CHUNK_BYTES >> 30);
    }
    let mut left = limits::GRID_EDGES;
    let grid = ChunkGrid::from_metadata(&document::typed(declared)?, shape)
        .map_err(|cause| error!(Unsupported, "the chunk grid {name:?} cannot be read: {cause}").caused_by(cause))?;
    let misfit = || error!(Metadata, "the chunk grid {name:?} does not cover the shape {shape:?}");
    let edges_along = |axis: usize| {
        let mut edges = vec![0u64];
        let mut cell = vec![0; shape.len()];
        while let Some(&edge) = edges.last().filter(|&&edge| edge < shape[axis]) {
            left = left.checked_sub(1).ok_or_else(too_many)?;
            let chunk = grid.chunk_shape_u64(&cell).ok().flatten().ok_or_else(misfit)?;
            edges.push(edge.checked_add(chunk[axis]).ok_or_else(misfit)?);
            cell[axis] += 1;
        }
        Ok(Cells::Edges(edges.into()))
    };
    (0..shape.len()).map(edges_along).collect()
}
