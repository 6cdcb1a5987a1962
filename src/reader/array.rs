//! The handle of an array.

use std::{fmt, sync::Arc};

use super::{Binding, engine::Engine, join::Joined, latch::Latch};
use crate::{
    DataType, Stats,
    error::Result,
    plan::Normalisation,
    zarr::{Layout, document},
};

/// A Zarr array, or one array of several stores joined along a dimension.
///
/// Any number of threads may read through it at once. Clones are the same handle.
#[derive(Clone)]
pub struct Array {
    pub(crate) engine: Arc<Engine>,
    pub(crate) joined: Arc<Joined>,
    pub(crate) latch: Arc<Latch>,
}

impl Array {
    /// The length of each dimension.
    pub fn shape(&self) -> &[u64] {
        &self.joined.metadata.shape
    }

    /// The type that a read gives unless it asks for another.
    pub fn dtype(&self) -> DataType {
        self.joined.dtype
    }

    /// The shape of a chunk: of an inner chunk if the array is sharded, and of the largest if they differ.
    pub fn chunks(&self) -> Vec<u64> {
        self.layout().chunk_shape()
    }

    /// The shape of a shard, if the array is sharded.
    pub fn shards(&self) -> Option<Vec<u64>> {
        (!self.layout().shards.is_empty()).then(|| self.layout().object_shape())
    }

    /// The name of each dimension, if it has one.
    pub fn dims(&self) -> &[Option<String>] {
        &self.joined.metadata.dimensions
    }

    /// The attributes, of the first store if there are several. A NaN or an infinity is a string.
    pub fn attrs(&self) -> serde_json::Map<String, serde_json::Value> {
        document::standard_object(&self.joined.metadata.attributes)
    }

    /// The work that this array has done so far.
    pub fn stats(&self) -> Stats {
        self.joined.counters.stats()
    }

    /// Makes later reads fail. Tensors that were read stay valid, and reads under way go on.
    pub fn close(&self) {
        self.latch.close(&self.engine);
    }

    /// The layout in the first store.
    pub(crate) fn layout(&self) -> &Layout {
        &self.joined.parts[0].source.layout
    }

    /// Decoded bytes of the whole array as it is stored, or `u64::MAX`.
    pub(crate) fn bytes(&self) -> u64 {
        self.joined.parts.iter().map(|part| part.source.layout.bytes()).fold(0, u64::saturating_add)
    }

    /// Names this array in an error.
    pub(crate) fn blame(&self, error: crate::Error) -> crate::Error {
        self.joined.parts[0].source.location.blame(error)
    }

    /// Prepares to add reads of this array to a request, for its output numbered `output`, of type `to`.
    pub(crate) fn bind(
        &self,
        output: usize,
        to: DataType,
        normalise: Option<Arc<Normalisation>>,
    ) -> Result<Binding<'_>> {
        self.latch.check().map_err(|error| self.blame(error))?;
        Ok(Binding::new(&self.joined, output, to, normalise))
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.joined.parts[0].source.location.to_string();
        write!(f, "Array({name:?}, shape={:?}, dtype={}, chunks={:?})", self.shape(), self.dtype(), self.chunks())
    }
}
