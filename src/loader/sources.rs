//! Opens what a loader reads, and finds its arrays and their dimensions.

use std::path::PathBuf;

use super::{
    Field,
    options::{LoaderBuilder, Origin},
};
use crate::{
    Array, Dataset, Dim, Error, ErrorKind, Node, OpenOptions,
    error::{Result, bail, error},
    zarr::metadata::{ArrayMetadata, Format},
};

/// The name of the one field of an array that is given no fields.
const ARRAY_FIELD: &str = "data";

/// The sources: one for each sample, or one for all. Unless they were handles, with the absolute paths of their stores.
pub fn open(options: &LoaderBuilder) -> Result<(Vec<Node>, Vec<PathBuf>)> {
    let open = options.decode_cf.into_iter().fold(options.open.clone(), OpenOptions::decode_cf);
    match (&options.source.0, &options.dim) {
        (Origin::Paths(paths), None) => open.open_each(paths.clone()),
        (Origin::Paths(paths), Some(dim)) => {
            open.dim(dim.clone()).open_resolving(paths.clone()).map(|(node, paths)| (vec![node], paths))
        }
        (Origin::Handles(handles), _) if handles.is_empty() => bail!(InvalidArgument, "the list of sources is empty"),
        (Origin::Handles(handles), Some(_)) if handles.len() > 1 => {
            bail!(InvalidArgument, "open handles cannot be joined; give their paths, or open those together with `dim`")
        }
        (Origin::Handles(handles), _) => Ok((handles.clone(), Vec::new())),
    }
}

/// The fields of a loader that is given none.
pub fn default_fields(source: &Node, dim: Option<&Dim>) -> Result<Vec<(String, Field)>> {
    let Node::Dataset(group) = source else { return Ok(vec![(ARRAY_FIELD.into(), Field::default())]) };
    let mut arrays = Vec::new();
    let mut unreadable = Vec::new();
    for (name, array) in group.arrays()? {
        match array {
            // Stores need not agree on an array that is no field.
            Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Metadata) => {
                unreadable.push((name, error));
            }
            array => arrays.push(array.and_then(|_| Named::new(source, Some(&name)))?),
        }
    }
    let is_coordinate =
        |name: &str, dims: &[Option<String>]| matches!(dims, [Some(only)] if name.rsplit('/').next() == Some(only));
    for (name, error) in unreadable {
        let Ok(metadata) = group.array_metadata(&name) else { return Err(error) };
        let dims = &metadata.dimensions;
        // An axis number stands for the name that it has in the widest array.
        let by_name = |dim: &Dim| {
            let reference = arrays.first().map(|_| widest(&arrays)).filter(|_| dims.iter().any(Option::is_some));
            reference.and_then(|widest| Some(widest.dim(dim.find(&widest.dims)?))).unwrap_or_else(|| dim.clone())
        };
        let has_samples = dim.is_none_or(|dim| by_name(dim).find(dims).is_some());
        if holds_numbers(&metadata) && has_samples && !is_coordinate(&name, dims) {
            return Err(error.within(format_args!("{name:?} would be a field, so give `fields` to go without it")));
        }
    }
    let is_data = |array: &&Named| {
        !is_coordinate(&array.name, &array.dims) && dim.is_none_or(|dim| array.axis(dim, widest(&arrays)).is_some())
    };
    let fields: Vec<_> = arrays.iter().filter(is_data).map(|array| (array.name.clone(), Field::default())).collect();
    if fields.is_empty() {
        return Err(group.with_location(error!(InvalidArgument, "it has no array to take samples from; give `fields`")));
    }
    Ok(fields)
}

/// Whether an array's elements are numbers or times, readable or not, and not text, bytes, objects or records.
fn holds_numbers(metadata: &ArrayMetadata) -> bool {
    let declared = metadata.document.get(if metadata.format == Format::V2 { "dtype" } else { "data_type" });
    let Some(name) = declared.and_then(|declared| declared.get("name").unwrap_or(declared).as_str()) else {
        return false;
    };
    let is_raw = name.strip_prefix('r').is_some_and(|bits| bits.parse::<u64>().is_ok());
    !(is_raw
        || name.trim_start_matches(['<', '>', '|', '=']).starts_with(['S', 'U', 'O', 'V', 'T'])
        || ["string", "utf", "bytes", "binary", "struct", "object"].iter().any(|word| name.contains(word)))
}

/// An array of a source, with all that is known of its dimensions.
#[derive(Clone)]
pub struct Named {
    /// Its path in the source, which is empty for the source itself.
    pub name: String,
    /// The same, but for the source itself the last part of its location.
    pub path: String,
    pub array: Array,
    pub dims: Vec<Option<String>>,
    pub shape: Vec<u64>,
    /// The source, if that is a group.
    group: Option<Dataset>,
}

impl Named {
    pub fn new(source: &Node, name: Option<&str>) -> Result<Self> {
        let (array, group) = match (source, name) {
            (Node::Dataset(group), Some(name)) => (group.array(name)?, Some(group.clone())),
            (Node::Array(array), Some(name)) => {
                let cause = error!(UnknownName, "it is an array, so it holds no {name:?}; give a field without names");
                return Err(array.with_location(cause));
            }
            (_, None) => (source.clone().into_array()?, None),
        };
        let name = name.unwrap_or_default().trim_matches('/').to_owned();
        let path = match group {
            Some(_) => name.clone(),
            None => array.joined.parts[0].source.location.to_string().rsplit('/').next().unwrap_or_default().into(),
        };
        Ok(Self { name, path, dims: array.dims().to_vec(), shape: array.shape().to_vec(), array, group })
    }

    /// One store's own copy of this array, which lacks the joined dimension.
    pub fn with_copy(&self, array: Array) -> Self {
        Self { shape: array.shape().to_vec(), array, ..self.clone() }
    }

    /// Whether the array `name` in the same group is known to hold numbers or times.
    pub fn neighbour_holds_numbers(&self, name: &str) -> bool {
        let parent = self.name.rsplit_once('/').map_or("", |(parent, _)| parent);
        let metadata = self.group.as_ref().and_then(|group| group.array_metadata(&format!("{parent}/{name}")).ok());
        metadata.is_some_and(|metadata| holds_numbers(&metadata))
    }

    /// The dimension of an axis, by its name if it has one.
    pub fn dim(&self, axis: usize) -> Dim {
        self.dims[axis].clone().map_or(Dim::Axis(axis as i64), Dim::Name)
    }

    pub fn has_names(&self) -> bool {
        self.dims.iter().any(Option::is_some)
    }

    /// Which axis `dim` is here. A number is an axis of `reference`, and carries over by its name if it has one.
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

/// The first of the arrays with the most dimensions. There is at least one.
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
