//! The native `open`, which `zarrdirect.open` and unpickling both call.

use pyo3::{
    IntoPyObjectExt,
    prelude::*,
    types::{PyDict, PyTuple},
};

use crate::{arguments, calls::detached, dataset::handle, recipe::Recipe, sources};

/// Opens `source` with the keyword arguments of `zarrdirect.open`, and gives the node at `path` below it.
#[pyfunction]
#[pyo3(signature = (source, options, path=""))]
pub fn open(source: &Bound<'_, PyAny>, options: &Bound<'_, PyDict>, path: &str) -> PyResult<Py<PyAny>> {
    let py = source.py();
    let (sources, descriptions) = sources::described(source)?;
    let opener = arguments::open_options(options)?;
    let (node, paths) = detached(py, || {
        let (root, sources) = opener.open_resolving(sources)?;
        Ok((if path.is_empty() { root } else { root.into_dataset()?.get(path)? }, sources))
    })?;
    // A store that was given as an object has an empty path.
    let mut descriptions = descriptions.into_iter();
    let resolved = paths.iter().map(|path| match path.as_os_str().is_empty().then(|| descriptions.next()).flatten() {
        Some(description) => Ok(description),
        None => path.as_os_str().into_bound_py_any(py),
    });
    let sources = PyTuple::new(py, resolved.collect::<PyResult<Vec<_>>>()?)?.unbind();
    handle(py, node, Recipe::new(sources, options.copy()?.unbind(), path))
}
