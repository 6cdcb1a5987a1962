//! Opens handles.

use pyo3::{prelude::*, types::PyDict};

use crate::{arguments, calls::detached, dataset::handle, recipe::Recipe};

/// Opens `source` with the keyword arguments of `zarrdirect.open`, and gives the node at `path` below it.
#[pyfunction]
#[pyo3(signature = (source, options, path=""))]
pub fn open(source: &Bound<'_, PyAny>, options: &Bound<'_, PyDict>, path: &str) -> PyResult<Py<PyAny>> {
    let py = source.py();
    let sources = arguments::sources(source)?;
    let opener = arguments::open_options(options)?;
    let (node, sources) = detached(py, || {
        let (root, sources) = opener.open_resolving(sources)?;
        Ok((if path.is_empty() { root } else { root.into_dataset()?.get(path)? }, sources))
    })?;
    handle(py, node, Recipe::new(sources, options.copy()?.unbind(), path))
}
