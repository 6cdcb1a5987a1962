//! Opens what a loader reads, and finds its arrays and their dimensions.

use std::path::PathBuf;

use super::{
    Field,
    options::{LoaderBuilder, Origin},
};
use crate::{
    Array, Dataset, Dim, Error, ErrorKind, Node, OpenOptions,
    error::{Result, bail, error},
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
    for (name, array) in group.arrays()? {
        match array {
            // Text cannot be a tensor.
            Err(error) if error.kind() == ErrorKind::Unsupported => {}
            array => arrays.push(array.and_then(|_| Named::new(source, Some(&name)))?),
        }
    }
    let is_data = |array: &&Named| {
        let is_coordinate = matches!(&array.dims[..], [Some(only)] if array.name.rsplit('/').next() == Some(only));
        !is_coordinate && dim.is_none_or(|dim| array.axis(dim, widest(&arrays)).is_some())
    };
    let fields: Vec<_> = arrays.iter().filter(is_data).map(|array| (array.name.clone(), Field::default())).collect();
    if fields.is_empty() {
        return Err(group.blame(error!(InvalidArgument, "it has no array to take samples from; give `fields`")));
    }
    Ok(fields)
}

/// An array of a source, with all that is known of its dimensions.
#[derive(Clone)]
pub struct Named {
    /// Its path in the source, which is empty for the source itself.
    pub name: String,
    pub array: Array,
    pub dims: Vec<Option<String>>,
    pub shape: Vec<u64>,
}

impl Named {
    pub fn new(source: &Node, name: Option<&str>) -> Result<Self> {
        let (array, axes) = match (source, name) {
            (Node::Dataset(group), Some(name)) => {
                let array = group.array(name)?;
                let unnamed = array.dims().iter().all(Option::is_none);
                (array, unnamed.then(|| image_axes(group, name)).flatten())
            }
            (Node::Array(array), Some(name)) => {
                let cause = error!(UnknownName, "it is an array, so it holds no {name:?}; give a field without names");
                return Err(array.blame(cause));
            }
            (_, None) => (source.clone().into_array()?, None),
        };
        let dims = axes.filter(|axes| axes.len() == array.dims().len()).unwrap_or_else(|| array.dims().to_vec());
        Ok(Self { name: name.unwrap_or_default().trim_matches('/').into(), shape: array.shape().to_vec(), array, dims })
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
    reference.array.blame(dim.unknown(&dims).within(option))
}

/// The axes of an OME-Zarr image before version 0.5, which only the group above the array names.
fn image_axes(group: &Dataset, path: &str) -> Option<Vec<Option<String>>> {
    let parent = match path.trim_matches('/').rsplit_once('/') {
        Some((parent, _)) => group.get(parent).ok()?.into_dataset().ok()?,
        None => group.clone(),
    };
    let axes = parent.attributes().get("multiscales")?.get(0)?.get("axes")?.as_array()?;
    Some(axes.iter().map(|axis| axis.get("name").unwrap_or(axis).as_str().map(String::from)).collect())
}
