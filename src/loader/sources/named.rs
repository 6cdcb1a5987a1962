//! An array of a source, with its name and its dimensions.

use crate::{
    Array, Dataset, Dim, Error, Node, Sel,
    error::{Result, error},
    zarr::metadata::{ArrayMetadata, Format},
};

/// An array of a source, with all that is known of its dimensions.
#[derive(Clone)]
pub struct Named {
    /// The name that fields know the array by. It is empty for a source that is itself an array.
    pub name: String,
    /// The same, but for a source that is an array it is the last part of that array's location.
    pub path: String,
    /// The name of the array's source, if several lie side by side. It begins the array's own name.
    pub side: Option<String>,
    pub array: Array,
    pub dims: Vec<Option<String>>,
    pub shape: Vec<u64>,
    /// The array's source, if that is a group.
    pub group: Option<Dataset>,
    /// The labels that a field takes along some axes.
    pub sel: Vec<(usize, Sel)>,
}

impl Named {
    /// The array at `name` in a group, or else the node itself, which must then be an array.
    pub fn new(node: &Node, name: Option<&str>) -> Result<Self> {
        let (array, group) = match (node, name) {
            (Node::Dataset(group), Some(name)) => (group.variable(name)?, Some(group.clone())),
            (Node::Array(array), Some(name)) => {
                let cause = error!(UnknownName, "it is an array, so it holds no {name:?}; give a field without names");
                return Err(array.with_location(cause));
            }
            (_, None) => (node.clone().into_array()?, None),
        };
        let name = name.unwrap_or_default().trim_matches('/').to_owned();
        let path = match group {
            Some(_) => name.clone(),
            None => array.joined.parts[0].source.location.to_string().rsplit('/').next().unwrap_or_default().into(),
        };
        Ok(Self {
            name,
            path,
            side: None,
            dims: array.dims().to_vec(),
            shape: array.shape().to_vec(),
            array,
            group,
            sel: Vec::new(),
        })
    }

    /// This array as one of the source `side`, which lies beside others.
    pub(super) fn in_side(self, side: &str) -> Self {
        let name = format!("{side}/{}", self.name).trim_end_matches('/').to_owned();
        Self { path: name.clone(), name, side: Some(side.into()), ..self }
    }

    /// One store's own copy of this array, which lacks the joined dimension.
    pub fn with_copy(&self, array: Array) -> Self {
        Self { shape: array.shape().to_vec(), array, ..self.clone() }
    }

    /// A name of the loader's as a path within this array's source.
    pub fn within_side<'a>(&self, name: &'a str) -> Option<&'a str> {
        self.side.as_ref().map_or(Some(name), |side| name.strip_prefix(side)?.strip_prefix('/'))
    }

    /// Whether the array `name` in the same group is known to hold numbers or times.
    pub fn neighbour_holds_numbers(&self, name: &str) -> bool {
        let parent = self.within_side(&self.name).and_then(|own| own.rsplit_once('/')).map_or("", |(parent, _)| parent);
        let metadata = self.group.as_ref().and_then(|group| group.array_metadata(&format!("{parent}/{name}")).ok());
        metadata.is_some_and(|metadata| holds_numbers(&metadata))
    }

    /// The dimension of an axis, by its name if it has one.
    pub fn dim(&self, axis: usize) -> Dim {
        self.dims[axis].clone().map_or(Dim::Axis(axis as i64), Dim::Name)
    }

    /// Whether any of the dimensions has a name.
    pub fn has_names(&self) -> bool {
        self.dims.iter().any(Option::is_some)
    }

    /// Which axis of this array `dim` is. A number is an axis of `reference`, and carries over by its name if it has one.
    pub fn axis(&self, dim: &Dim, reference: &Self) -> Option<usize> {
        let own = dim.find(&self.dims);
        let Dim::Axis(_) = dim else { return own };
        let theirs = dim.find(&reference.dims)?;
        if reference.dims[theirs].is_none() || !self.has_names() {
            return own;
        }
        let has_other_name = |&axis: &usize| {
            self.shape[axis] == reference.shape[theirs]
                && (self.dims[axis].is_none() || !reference.dims.contains(&self.dims[axis]))
        };
        let is_namesake = |&axis: &usize| self.dims[axis] == reference.dims[theirs];
        own.filter(is_namesake).or_else(|| (0..self.dims.len()).find(is_namesake)).or(own.filter(has_other_name))
    }
}

/// The sample dimension, as an axis of an array that has it.
#[derive(Clone)]
pub struct SampleDimension {
    pub array: Named,
    pub axis: usize,
}

impl SampleDimension {
    /// The dimension's name, or else the number of its axis.
    pub fn label(&self) -> String {
        self.array.dims[self.axis].clone().unwrap_or_else(|| self.axis.to_string())
    }

    /// How many positions the dimension has.
    pub fn length(&self) -> u64 {
        self.array.shape[self.axis]
    }

    /// The positions of each of the stores that are joined along the dimension.
    pub fn stores(&self) -> impl Iterator<Item = std::ops::Range<u64>> {
        let parts = self.array.array.joined.parts_along(self.axis);
        parts.map(|part| part.start..part.start + part.source.layout.shape[self.axis])
    }
}

/// The first of the arrays with the most dimensions. There must be at least one.
pub fn widest<'a>(arrays: impl IntoIterator<Item = &'a Named>) -> &'a Named {
    let wider = |a: &'a Named, b: &'a Named| if b.dims.len() > a.dims.len() { b } else { a };
    arrays.into_iter().reduce(wider).expect("there is an array")
}

/// The error that `option` names a dimension that none of these arrays has.
pub fn unknown<'a>(option: &str, dim: &Dim, arrays: impl IntoIterator<Item = &'a Named> + Clone) -> Error {
    let reference = widest(arrays.clone());
    let mut dims = reference.dims.clone();
    for name in arrays.into_iter().flat_map(|array| &array.dims) {
        if matches!(dim, Dim::Name(_)) && !dims.contains(name) {
            dims.push(name.clone());
        }
    }
    reference.array.with_location(dim.unknown(&dims).within(option))
}

/// Whether an array's elements are numbers or times, readable or not, and not text, bytes, objects or records.
pub fn holds_numbers(metadata: &ArrayMetadata) -> bool {
    let declared = metadata.document.get(if metadata.format == Format::V2 { "dtype" } else { "data_type" });
    let Some(name) = declared.and_then(|declared| declared.get("name").unwrap_or(declared).as_str()) else {
        return false;
    };
    let is_raw = name.strip_prefix('r').is_some_and(|bits| bits.parse::<u64>().is_ok());
    !(is_raw
        || name.trim_start_matches(['<', '>', '|', '=']).starts_with(['S', 'U', 'O', 'V', 'T'])
        || ["string", "utf", "bytes", "binary", "struct", "object"].iter().any(|word| name.contains(word)))
}
