//! The handle of an array.

use std::{fmt, sync::Arc};

use super::{
    Binding, Label,
    agreement::{self, Relation},
    close_flag::CloseFlag,
    compare,
    copies::Copies,
    engine::Engine,
    hierarchy::StoredNode,
    join::Joined,
    sparse::CsrMatrix,
    surroundings,
};
use crate::{
    DataType, Dim, Stats,
    error::{Result, error},
    io::location::Location,
    plan::Normalisation,
    zarr::{Layout, document},
};

/// The words with which an error begins when the joined stores disagree on an array that each has its own copy of.
const UNJOINED: &str = "the array lacks the joined dimension, and its value";

/// A Zarr array, or one array of several stores joined along a dimension.
///
/// Any number of threads may read through it at once, and clones share its caches and statistics. Start with
/// [`read`](Self::read), or with [`select`](Self::select) for more options.
#[derive(Clone)]
pub struct Array {
    pub(crate) engine: Arc<Engine>,
    pub(crate) joined: Arc<Joined>,
    pub(crate) copies: Arc<Copies>,
    pub(crate) close_flag: Arc<CloseFlag>,
    /// A bit for each axis that this clone reads by label, so that its stores may order the labels differently.
    pub(crate) axes_by_label: u64,
    /// What an array that stands for a group of AnnData has beyond its shape and type.
    pub(crate) encoded: Option<Arc<Encoded>>,
}

/// A group of AnnData that is read as one array.
pub enum Encoded {
    /// The CSR matrix of each joined store.
    Sparse(Vec<CsrMatrix>),
    /// The categories that the codes count.
    Categorical(Vec<Label>),
}

impl Array {
    /// Makes the handle of an array from its node in each store that has it. `lacking` is the first store that does
    /// not. If the array has no `dim` to be joined along, it is read from the first store.
    pub(super) fn new(
        engine: Arc<Engine>,
        mut stored: Vec<StoredNode>,
        lacking: Option<Location>,
        dim: Option<&Dim>,
        close_flag: Arc<CloseFlag>,
    ) -> Result<Self> {
        let axis = dim.zip(stored[0].array()).and_then(|(dim, array)| dim.find(&array.dimensions));
        let mut alignments = Vec::new();
        if let Some(axis) = axis.filter(|_| stored.len() > 1) {
            stored = surroundings::with_parents(&engine, stored)?;
            alignments = agreement::check_joined(&engine, &stored, axis)?;
        }
        let stored = surroundings::with_time_units(&engine, stored)?;
        let parts = if axis.is_some() { &stored } else { &stored[..1] };
        let joined = Arc::new(Joined::new(&engine, parts, dim, alignments, Arc::default())?);
        Ok(Self {
            engine,
            joined,
            copies: Arc::new(Copies::new(stored, lacking)),
            close_flag,
            axes_by_label: 0,
            encoded: None,
        })
    }

    /// The length of each dimension.
    pub fn shape(&self) -> &[u64] {
        &self.joined.metadata.shape
    }

    /// The type that a read gives unless it asks for another.
    pub fn dtype(&self) -> DataType {
        self.joined.dtype
    }

    /// The shape of a chunk. That is an inner chunk if the array is sharded, and the largest if chunks differ.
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
        self.close_flag.close(&self.engine);
    }

    /// The layout in the first store.
    pub(crate) fn layout(&self) -> &Layout {
        &self.joined.parts[0].source.layout
    }

    /// The decoded bytes of the whole array in its stored type, or `u64::MAX` if that overflows.
    pub(crate) fn bytes(&self) -> u64 {
        self.joined.parts.iter().map(|part| part.source.layout.bytes()).fold(0, u64::saturating_add)
    }

    /// Names this array in an error.
    pub(crate) fn with_location(&self, error: crate::Error) -> crate::Error {
        self.joined.parts[0].source.location.with_location(error)
    }

    /// Prepares to add reads of this array to a request, for its output numbered `output`, of type `to`.
    pub(crate) fn bind(
        &self,
        output: usize,
        to: DataType,
        normalise: Option<Arc<Normalisation>>,
    ) -> Result<Binding<'_>> {
        self.check_open()?;
        assert!(!self.is_sparse(), "a sparse matrix has no chunks to read");
        self.check_aligned()?;
        if self.copies.stored.len() > self.joined.parts.len()
            && let Some(difference) = self.copies.difference(&self.engine)?
        {
            return Err(difference.error(&self.copies.stored, UNJOINED));
        }
        Ok(Binding::new(&self.joined, output, to, normalise))
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        self.close_flag.check().map_err(|error| self.with_location(error))
    }

    /// The CSR matrix of each joined store. The list is empty for any other array.
    pub(crate) fn sparse_parts(&self) -> &[CsrMatrix] {
        if let Some(Encoded::Sparse(parts)) = self.encoded.as_deref() { parts } else { &[] }
    }

    pub(crate) fn is_sparse(&self) -> bool {
        !self.sparse_parts().is_empty()
    }

    pub(crate) fn is_categorical(&self) -> bool {
        matches!(self.encoded.as_deref(), Some(Encoded::Categorical(_)))
    }

    /// The axes that this clone reads by label.
    pub(crate) fn axes_by_label(&self) -> impl Iterator<Item = usize> {
        (0..self.shape().len()).filter(|axis| self.axes_by_label & (1 << axis) != 0)
    }

    /// A handle for the first store's array alone.
    pub(crate) fn first_copy(&self) -> Result<Self> {
        self.alone(self.copies.stored[0].clone(), &self.engine)
    }

    /// Refuses an array whose stores order the labels of an axis differently, unless that axis is read by label.
    pub(crate) fn check_aligned(&self) -> Result<()> {
        let by_position = self.joined.alignments.iter().find(|it| self.axes_by_label().all(|axis| axis != it.axis));
        by_position.map_or(Ok(()), |alignment| Err(alignment.refusal.clone()))
    }

    /// A handle for each joined store's own copy of this array, or `None` if the copies are equal. The copies must have
    /// one shape, and their numbers must mean the same. The first call reads and compares them.
    pub(crate) fn differing_copies(&self) -> Result<Option<Vec<Self>>> {
        if self.copies.difference(&self.engine)?.is_none() {
            return Ok(None);
        }
        let stored = &self.copies.stored;
        if let Some(store) = &self.copies.lacking {
            return Err(store.with_location(error!(
                Metadata,
                "it has no {}, of which the other stores have their own", stored[0].location
            )));
        }
        if let Some(difference) = compare::metadata_difference(stored)? {
            return Err(difference.error(stored, UNJOINED));
        }
        let copies = stored.iter().map(|copy| self.alone(copy.clone(), &self.engine)).collect::<Result<Vec<_>>>()?;
        check_alike(&copies.iter().collect::<Vec<_>>(), &[])?;
        if let Some(other) = copies.iter().find(|other| other.dtype() != copies[0].dtype()) {
            let own = other.dtype();
            let first = copies[0].dtype();
            return Err(other.with_location(error!(
                Metadata,
                "its data type is {own}, and that of {} is {first}", stored[0].location
            )));
        }
        Ok(Some(copies))
    }

    /// Finds the array `name` for each store, in this array's group or in one above it. The handles read through
    /// `engine`. The list is empty if the first store has no such array.
    pub(crate) fn beside(&self, name: &str, engine: &Arc<Engine>) -> Result<Vec<Option<Self>>> {
        let parts = surroundings::with_parents(&self.engine, self.copies.stored[..self.joined.parts.len()].to_vec())?;
        let mut found = surroundings::beside_each(&self.engine, &parts[..1], name)?;
        if found[0].is_none() {
            return Ok(Vec::new());
        }
        found.extend(surroundings::beside_each(&self.engine, &parts[1..], name)?);
        found.into_iter().map(|found| found.map(|found| self.alone(found, engine)).transpose()).collect()
    }

    /// The attributes of the group that holds the array in the first store, if that group has been read.
    pub(crate) fn group_attributes(&self) -> Option<&document::Object> {
        self.copies.stored[0].ancestors().next().map(|(group, _)| group.attributes())
    }

    /// Reads the labels along an axis, from its coordinate or from the channels, variables or genes of the first store.
    /// The axis along which several stores are joined has none.
    pub(crate) fn labels(&self, axis: usize) -> Result<Option<Vec<Label>>> {
        if self.joined.parts.len() > 1 && axis == self.joined.axis {
            return Ok(None);
        }
        let first = surroundings::with_parents(&self.engine, self.copies.stored[..1].to_vec())?;
        agreement::read_labels(&self.engine, &first[0], axis)
    }

    /// Reads the labels along an axis. Along the joined axis it reads those of every store in turn, and each store must
    /// have them.
    pub(crate) fn joined_labels(&self, axis: usize) -> Result<Option<Vec<Label>>> {
        let stores = self.copies.stored[..self.joined.parts_along(axis).count()].to_vec();
        let stores = surroundings::with_parents(&self.engine, stores)?;
        let each = stores.iter().map(|store| agreement::read_labels(&self.engine, store, axis));
        Ok(each.collect::<Result<Option<Vec<_>>>>()?.map(|each| each.concat()))
    }

    /// A handle for an array in a single store, which is closed when this one is.
    fn alone(&self, stored: StoredNode, engine: &Arc<Engine>) -> Result<Self> {
        let alone = Self::new(engine.clone(), vec![stored], None, None, self.close_flag.child())?;
        Ok(Self { axes_by_label: self.axes_by_label, ..alone })
    }
}

/// Refuses arrays that are separate sources of samples, unless their numbers mean the same. They may differ in their
/// shapes, in where and when they are, and along the axes that the first has `cropped` or reads by label.
pub(crate) fn check_alike(arrays: &[&Array], cropped: &[usize]) -> Result<()> {
    let [first, others @ ..] = arrays else { return Ok(()) };
    if others.is_empty() {
        return Ok(());
    }
    others.iter().try_for_each(|other| other.joined.parts[0].check_means_as(&first.joined.parts[0]))?;
    let free: Vec<usize> = first.axes_by_label().chain(cropped.iter().copied()).collect();
    let stored = arrays.iter().map(|array| array.copies.stored[0].clone()).collect();
    agreement::check_arrays(
        &first.engine,
        &surroundings::with_parents(&first.engine, stored)?,
        Relation { joined: None, free: &free },
    )
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.joined.parts[0].source.location.to_string();
        write!(f, "Array({name:?}, shape={:?}, dtype={}, chunks={:?})", self.shape(), self.dtype(), self.chunks())
    }
}
