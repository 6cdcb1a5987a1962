//! Joins the same array of several stores along one axis.

use std::sync::Arc;

use super::{alignment::Alignment, engine::Engine, hierarchy::StoredNode};
use crate::{
    DataType, Dim, Join,
    error::{Result, bail, error},
    fetch::{Counters, Source},
    zarr::{
        Layout,
        cf::{self, Encoding},
        document::{self, Object},
        metadata::{ArrayMetadata, Node},
    },
};

/// The immutable description of an array, which is in one store or is joined from several.
pub struct Joined {
    /// The first store's metadata, but for the length of the joined axis.
    pub metadata: ArrayMetadata,
    /// The type that a read gives unless it asks for another.
    pub dtype: DataType,
    /// The axis along which the parts follow one another. It means nothing where there is one part.
    pub axis: usize,
    pub parts: Vec<Part>,
    /// The axes whose labels the stores order differently. The joined array has the first store's order.
    pub alignments: Vec<Alignment>,
    pub counters: Arc<Counters>,
    pub join: Join,
}

/// The part of a joined array that one store holds.
pub struct Part {
    pub source: Arc<Source>,
    /// The position at which the part begins along the joined axis.
    pub start: u64,
    /// The encoding that reads decode, if `decode_cf` is set.
    pub encoding: Option<Arc<Encoding>>,
    /// The meaning of stored numbers that are read undecoded. It is their encoding, or else the text of units that
    /// cannot be decoded.
    pub meaning: Result<Option<Encoding>, String>,
    node: Arc<Node>,
}

impl Joined {
    /// Describes the array of one store, whose work adds to `counters`.
    pub fn alone(engine: &Engine, array: &StoredNode, counters: Arc<Counters>) -> Result<Self> {
        Self::new(engine, std::slice::from_ref(array), None, Vec::new(), counters)
    }

    /// Joins `arrays` along `dim`. There is one array, or each has that dimension. Their work adds to `counters`.
    pub fn new(
        engine: &Engine,
        arrays: &[StoredNode],
        dim: Option<&Dim>,
        alignments: Vec<Alignment>,
        counters: Arc<Counters>,
    ) -> Result<Self> {
        let first = array_metadata(&arrays[0])?;
        let axis = dim.and_then(|dim| dim.find(&first.dimensions)).unwrap_or(0);
        let layouts = arrays
            .iter()
            .map(|array| Layout::new(array_metadata(array)?).map_err(|error| array.location.with_location(error)));
        let layouts = layouts.collect::<Result<Vec<_>>>()?;
        let outgrows_cache = layouts.iter().map(Layout::bytes).fold(0, u64::saturating_add) > 2 * engine.machine_memory;

        let free_axes: Vec<usize> = alignments.iter().map(|alignment| alignment.axis).chain([axis]).collect();
        let mut parts = Vec::new();
        let mut length = 0u64;
        let mut dtype = None;
        for (array, layout) in arrays.iter().zip(layouts) {
            let metadata = array_metadata(array)?;
            let with_location = |error| array.location.with_location(error);
            let (encoding, meaning) = match Encoding::new(metadata, layout.element.dtype) {
                encoding if engine.settings.decode_cf => (encoding.map_err(with_location)?.map(Arc::new), Ok(None)),
                _ if !cf::ATTRIBUTES.iter().any(|name| metadata.attributes.contains_key(*name)) => (None, Ok(None)),
                encoding => (
                    None,
                    encoding
                        .map_err(|_| format!("{:?}", ["units", "calendar"].map(|name| metadata.attributes.get(name)))),
                ),
            };
            let own = encoding.as_ref().map_or(layout.element.dtype, |encoding| encoding.decoded);
            let agreed = check_shape(first, metadata, &free_axes)
                .and_then(|()| common_type(dtype.unwrap_or(own), own, engine.settings.decode_cf));
            dtype = Some(agreed.map_err(|error| {
                with_location(error.within(format_args!("it cannot be joined to {}", arrays[0].location)))
            })?);

            let start = length;
            let own_length = layout.shape.get(axis).copied().unwrap_or(0);
            length = (length + own_length <= i64::MAX as u64)
                .then_some(length + own_length)
                .ok_or_else(|| with_location(error!(Limit, "the joined array is too long")))?;
            let source = Source {
                missing: engine.settings.missing,
                outgrows_cache,
                counters: counters.clone(),
                guard: Some(array.guard()),
                ..Source::new(array.location.clone(), Arc::new(layout))
            };
            parts.push(Part { source: Arc::new(source), start, encoding, meaning, node: array.node.clone() });
        }
        let mut metadata = first.clone();
        if let Some(joined) = metadata.shape.get_mut(axis) {
            *joined = length;
        }
        Ok(Self {
            metadata,
            dtype: dtype.expect("there is an array"),
            axis,
            parts,
            alignments,
            counters,
            join: engine.settings.join,
        })
    }

    /// Refuses to mix the stored numbers of two parts that encode their values differently.
    pub fn check_same_meaning(&self, first: usize, other: usize) -> Result<()> {
        self.parts[other].check_means_as(&self.parts[first])
    }

    pub fn is_remote(&self) -> bool {
        self.parts.iter().any(|part| part.source.location.store.profile().remote)
    }

    /// Returns the parts that follow one another along an axis. Along any axis but the joined one, that is the first
    /// part alone.
    pub fn parts_along(&self, axis: usize) -> impl Iterator<Item = &Part> {
        self.parts.iter().take(if self.axis == axis { usize::MAX } else { 1 })
    }
}

impl Part {
    /// Refuses this part's stored numbers if they are encoded differently from those of `first`.
    pub fn check_means_as(&self, first: &Self) -> Result<()> {
        if self.meaning == first.meaning {
            return Ok(());
        }
        Err(self.source.location.with_location(error!(
            Metadata,
            "its encoding {} differs from that of {}, {}, so their stored numbers cannot be read together; open with \
             decode_cf=True",
            self.describe_encoding(),
            first.source.location,
            first.describe_encoding()
        )))
    }

    fn describe_encoding(&self) -> String {
        let Node::Array(array) = &*self.node else { return String::new() };
        let names = cf::ATTRIBUTES.into_iter().filter(|name| *name != "_ARRAY_DIMENSIONS").chain(["calendar"]);
        let attributes = names.filter_map(|name| array.attributes.get_key_value(name));
        let shown = attributes.chain(array.document.get_key_value("fill_value"));
        document::python_text(&shown.map(|(name, value)| (name.clone(), value.clone())).collect::<Object>())
    }
}

/// Returns the metadata of a node that must be an array.
pub fn array_metadata(stored: &StoredNode) -> Result<&ArrayMetadata> {
    match &*stored.node {
        Node::Array(metadata) => Ok(metadata),
        Node::Group { .. } => {
            Err(stored.location.with_location(error!(Metadata, "it is a group, but in the first store it is an array")))
        }
    }
}

/// Checks that two arrays have the same dimensions, and the same lengths but along `free_axes`.
fn check_shape(first: &ArrayMetadata, other: &ArrayMetadata, free_axes: &[usize]) -> Result<()> {
    let differs = |(index, (a, b))| !free_axes.contains(&index) && a != b;
    if first.shape.len() != other.shape.len() || first.shape.iter().zip(&other.shape).enumerate().any(differs) {
        bail!(Metadata, "its shape is {:?}, and that one's is {:?}", other.shape, first.shape);
    }
    if first.dimensions.iter().zip(&other.dimensions).any(|(a, b)| a.is_some() && b.is_some() && a != b) {
        let names = |metadata: &ArrayMetadata| metadata.dimensions.iter().flatten().cloned().collect::<Vec<_>>();
        bail!(Metadata, "its dimensions are {:?}, and that one's are {:?}", names(other), names(first));
    }
    Ok(())
}

/// Returns the type of a joined array. Under `decode_cf`, one store may be packed or masked and another not, and
/// `float64` then holds the values of both.
fn common_type(before: DataType, own: DataType, decode_cf: bool) -> Result<DataType> {
    let real = |dtype: DataType| dtype.is_float() || dtype.is_integer();
    match before == own {
        true => Ok(own),
        false if decode_cf && real(before) && real(own) && (before.is_float() || own.is_float()) => {
            Ok(DataType::Float64)
        }
        false if decode_cf => bail!(Metadata, "its data type is {own}, and that one's is {before}"),
        false => bail!(
            Metadata,
            "its data type is {own}, and that one's is {before}; if they are packed differently, use decode_cf"
        ),
    }
}
