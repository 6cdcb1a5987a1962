//! The fields of a loader that is given none.

use super::named::{Named, holds_numbers, widest};
use crate::{
    Dataset, Dim, ErrorKind, Node,
    error::{Result, error},
};

/// The paths of the arrays of a group that have `dim`, other than its coordinate, text, and the array `episodes`.
pub fn data_arrays(group: &Dataset, dim: Option<&Dim>, episodes: Option<&str>) -> Result<Vec<String>> {
    let node = Node::Dataset(group.clone());
    let mut arrays = Vec::new();
    let mut unreadable = Vec::new();
    for (name, array) in group.arrays()? {
        match array {
            _ if episodes.is_some_and(|episodes| episodes.trim_matches('/') == name) => {}
            // Stores need not agree on an array that is no field.
            Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Metadata) => {
                unreadable.push((name, error));
            }
            array => arrays.push(array.and_then(|_| Named::new(&node, Some(&name)))?),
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
    let names: Vec<_> = arrays.iter().filter(is_data).map(|array| array.name.clone()).collect();
    if names.is_empty() {
        return Err(group.with_location(error!(InvalidArgument, "it has no array to take samples from; give `fields`")));
    }
    Ok(names)
}
