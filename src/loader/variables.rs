//! Opens a loader's kind of source for callers that take whole variables and no samples.

use super::{
    LoaderBuilder,
    schema::check_unpacked,
    sources::{self, Named, SampleSource},
};
use crate::{
    Array, Dim, Node,
    error::{Result, bail},
};

/// The variables of some sources.
pub struct Variables {
    /// Each variable's name, and its array in each source.
    pub variables: Vec<(String, Vec<Array>)>,
    /// Whether the sources are arrays, and no groups.
    pub is_an_array: bool,
    first: SampleSource,
}

impl Variables {
    /// Returns whether any array of the first source has a dimension of this name, be it a variable or not.
    pub fn has_dimension(&self, dim: &Dim) -> Result<bool> {
        self.first.has_dimension(dim)
    }
}

/// Opens the sources, and finds the arrays of these names, or else those that would be a loader's default fields.
pub fn open_variables(options: &LoaderBuilder, names: Option<&[String]>) -> Result<Variables> {
    let (sources, _) = sources::open(options)?;
    let is_an_array = matches!(sources[0], SampleSource::One(Node::Array(_)));
    let names: Vec<Option<String>> = match names {
        Some([]) => bail!(InvalidArgument, "the list of names is empty"),
        Some(names) => names.iter().cloned().map(Some).collect(),
        None if is_an_array => vec![None],
        None => sources[0].default_fields(options)?.into_iter().map(|it| Some(it.0)).collect(),
    };
    let mut variables = Vec::new();
    for name in names {
        let named = sources.iter().map(|source| source.array(name.as_deref())).collect::<Result<Vec<_>>>()?;
        let mut arrays = Vec::new();
        for Named { array, .. } in &named {
            if options.decode_cf != Some(false) {
                check_unpacked(array).map_err(|error| array.with_location(error))?;
            }
            // An array that lacks the joined dimension may be another in each store.
            let copies = (array.copies.stored.len() > array.joined.parts.len()).then(|| array.differing_copies());
            arrays.extend(copies.transpose()?.flatten().unwrap_or_else(|| vec![array.clone()]));
        }
        variables.push((named[0].path.clone(), arrays));
    }
    Ok(Variables { variables, is_an_array, first: sources[0].clone() })
}
