//! Opens handles, and remembers how, so that they pickle.

use std::{path::PathBuf, sync::Arc};

use pyo3::{
    IntoPyObjectExt,
    prelude::*,
    types::{PyDict, PyTuple},
};
use zarrdirect::Node;

use crate::{arguments, array::Array, calls::detached, dataset::Dataset};

/// The arguments of `open` that give a handle again, in any process.
#[derive(Clone)]
pub struct Recipe {
    root: Arc<(Vec<PathBuf>, Py<PyDict>)>,
    /// Below the root, or empty.
    path: String,
}

impl Recipe {
    pub fn child(&self, name: &str) -> Self {
        Self { root: self.root.clone(), path: format!("{}/{name}", self.path) }
    }

    pub fn reduce<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let sources: Vec<_> = self.root.0.iter().map(|source| source.as_os_str()).collect();
        (py.import("zarrdirect._native")?.getattr("open")?, (sources, &self.root.1, &self.path)).into_pyobject(py)
    }
}

pub fn handle(py: Python<'_>, node: Node, recipe: Recipe) -> PyResult<Py<PyAny>> {
    match node {
        Node::Array(array) => Array { array, recipe }.into_py_any(py),
        other => Dataset { dataset: other.into_dataset().map_err(crate::calls::exception)?, recipe }.into_py_any(py),
    }
}

/// Opens `source` with the keyword arguments of `zarrdirect.open`, and gives the node at `path` below it.
#[pyfunction]
#[pyo3(signature = (source, options, path=""))]
pub fn open(source: &Bound<'_, PyAny>, options: &Bound<'_, PyDict>, path: &str) -> PyResult<Py<PyAny>> {
    let (py, sources, opener) = (source.py(), arguments::sources(source)?, arguments::open_options(options)?);
    let (node, sources) = detached(py, || {
        let (root, sources) = opener.open_resolving(sources)?;
        Ok((if path.is_empty() { root } else { root.into_dataset()?.get(path)? }, sources))
    })?;
    handle(py, node, Recipe { root: Arc::new((sources, options.copy()?.unbind())), path: path.to_owned() })
}
