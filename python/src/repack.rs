//! Rewrites a source for its samples, and spells the command that would.

use std::path::PathBuf;

use pyo3::{prelude::*, types::PyDict};
use zarrdirect::{Dim, Node, RepackOptions, internal};

use crate::{
    arguments,
    array::Array,
    calls::{detached, from_json, invalid},
    dataset::Dataset,
};

/// Repacks an open handle with the keyword arguments of `zarrdirect.repack`, and returns the report as a dict.
#[pyfunction]
pub fn repack<'py>(
    source: &Bound<'py, PyAny>,
    target: PathBuf,
    options: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let node = match source.cast::<Array>() {
        Ok(array) => Node::Array(array.get().array.clone()),
        Err(_) => Node::Dataset(source.cast::<Dataset>()?.get().dataset.clone()),
    };
    let options = RepackOptions::new(sample(options.get_item("sample")?.cast()?)?)
        .memory(arguments::size(&options.get_item("memory")?)?)
        .compression(arguments::parsed(&options.get_item("compression")?)?)
        .exclude(options.get_item("exclude")?.extract::<Vec<String>>()?)
        .progress(options.get_item("progress")?.is_truthy()?);
    let report = detached(source.py(), || options.repack(&node, target))?;
    from_json(source.py(), &serde_json::json!(report).to_string())
}

/// Returns the `zarrdirect repack` command for these sources, flags and sample, quoted for a shell.
#[pyfunction]
pub fn repack_command(
    sources: Vec<String>,
    flags: Vec<(String, String)>,
    lengths: &Bound<'_, PyDict>,
) -> PyResult<String> {
    let flags: Vec<_> = flags.iter().map(|(name, value)| (name.as_str(), value.clone())).collect();
    Ok(internal::repack_command(&sources, &flags, &sample(lengths)?))
}

fn sample(lengths: &Bound<'_, PyDict>) -> PyResult<Vec<(Dim, u64)>> {
    let entry = |(dim, length): (Bound<'_, PyAny>, Bound<'_, PyAny>)| {
        let refused =
            |_| invalid(format!("the sample's length along {dim:?} must be a whole number from 1 on, not {length:?}"));
        Ok((arguments::dim(&dim)?, length.extract().map_err(refused)?))
    };
    lengths.iter().map(entry).collect()
}
