//! Remembers how a handle was opened, so that it pickles.

use std::sync::Arc;

use pyo3::{
    prelude::*,
    types::{PyDict, PyTuple},
};

/// The arguments of `open` that give a handle again, in any process.
#[derive(Clone)]
pub struct Recipe {
    /// The resolved sources, and the options that they were opened with.
    root: Arc<(Py<PyTuple>, Py<PyDict>)>,
    /// The node's path below the root, which is empty for the root itself.
    path: String,
}

impl Recipe {
    pub fn new(sources: Py<PyTuple>, options: Py<PyDict>, path: &str) -> Self {
        Self { root: Arc::new((sources, options)), path: path.to_owned() }
    }

    /// Returns the recipe of the node at the path `name` below this one.
    pub fn child(&self, name: &str) -> Self {
        Self { root: self.root.clone(), path: format!("{}/{name}", self.path) }
    }

    /// Returns the function and the arguments that `__reduce__` gives to `pickle`.
    pub fn reduce<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let sources = self.root.0.bind(py).to_list();
        (py.import("zarrdirect._native")?.getattr("open")?, (sources, &self.root.1, &self.path)).into_pyobject(py)
    }
}
