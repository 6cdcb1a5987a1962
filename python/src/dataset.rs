//! The Python class `Dataset`.

use pyo3::{
    IntoPyObjectExt,
    exceptions::PyAttributeError,
    prelude::*,
    types::{PyIterator, PyList, PyString, PyTuple},
};
use zarrdirect::{Node, internal};

use crate::{
    array::Array,
    calls::{detached, exception, from_json},
    recipe::Recipe,
};

/// A Zarr group, or the same group of several stores joined along a dimension.
///
/// Index it by a name or a `/`-separated path to get an `Array`, or the `Dataset` of a group within it.
#[pyclass(frozen, mapping, module = "zarrdirect")]
pub struct Dataset {
    pub dataset: zarrdirect::Dataset,
    pub recipe: Recipe,
}

#[pymethods]
impl Dataset {
    /// The attributes, of the first store if there are several.
    #[getter]
    fn attrs<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        from_json(py, &internal::dataset_attributes(&self.dataset))
    }

    /// Returns the names of the arrays and groups directly in this group.
    fn keys(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        detached(py, || self.dataset.keys())
    }

    /// Closes the group and the arrays that were taken from it, so that later reads fail. Tensors stay valid.
    fn close(&self, py: Python<'_>) {
        py.detach(|| self.dataset.close());
    }

    /// Reads the bytes `start:end` of the stored object under `key`, or returns `None` if it is absent.
    fn _object(&self, py: Python<'_>, key: &str, start: i64, end: Option<u64>) -> PyResult<Option<Vec<u8>>> {
        detached(py, || internal::read_object(&self.dataset, key, start, end))
    }

    /// Lists the names of the folders in the folder at `path`.
    fn _folders(&self, py: Python<'_>, path: &str) -> PyResult<Vec<String>> {
        detached(py, || internal::list_folders(&self.dataset, path))
    }

    /// Returns whether the store is made of references.
    fn _has_references(&self) -> bool {
        internal::has_references(&self.dataset)
    }

    /// Opens the array at `path` by the metadata that zarr-python has read.
    fn _described(
        &self,
        py: Python<'_>,
        path: &str,
        zarr_format: u8,
        document: &[u8],
        attributes: &[u8],
    ) -> PyResult<Array> {
        let array = detached(py, || self.dataset.described_array(path, zarr_format, document, attributes))?;
        Ok(Array { array, recipe: self.recipe.child(path) })
    }

    fn __getitem__(&self, py: Python<'_>, path: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        let path = &*path.cast::<PyString>().map_err(|_| self.not_an_array(py))?.to_cow()?;
        handle(py, detached(py, || self.dataset.get(path))?, self.recipe.child(path))
    }

    fn __getattr__(&self, py: Python<'_>, name: &str) -> PyResult<Py<PyAny>> {
        let is_an_arrays = !name.starts_with('_') && py.get_type::<Array>().hasattr(name)?;
        let hint = if is_an_arrays { format!(": {}", self.not_an_array(py).value(py)) } else { String::new() };
        Err(PyAttributeError::new_err(format!("a Dataset has no attribute {name:?}{hint}")))
    }

    fn __contains__(&self, py: Python<'_>, path: &str) -> PyResult<bool> {
        detached(py, || self.dataset.contains(path))
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        PyList::new(py, self.keys(py)?)?.try_iter()
    }

    fn __len__(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.keys(py)?.len())
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyTuple>) {
        self.close(exception.py());
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        self.recipe.reduce(py)
    }

    fn __repr__(&self) -> String {
        format!("<zarrdirect.{:?}>", self.dataset)
    }
}

impl Dataset {
    /// Returns the error for using this group as an array, which lists what it holds.
    fn not_an_array(&self, py: Python<'_>) -> PyErr {
        detached(py, || Node::Dataset(self.dataset.clone()).into_array()).expect_err("a group is no array")
    }
}

/// Wraps a node in an `Array` or a `Dataset`.
pub fn handle(py: Python<'_>, node: Node, recipe: Recipe) -> PyResult<Py<PyAny>> {
    match node {
        Node::Array(array) => Array { array, recipe }.into_py_any(py),
        other => Dataset { dataset: other.into_dataset().map_err(exception)?, recipe }.into_py_any(py),
    }
}
