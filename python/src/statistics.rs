//! Computes, saves and loads statistics, which `zarrdirect.Statistics` wraps in NumPy arrays.

use std::path::PathBuf;

use pyo3::{
    prelude::*,
    types::{PyBytes, PyDict},
};
use zarrdirect::KeptDimension;

use crate::{
    arguments,
    calls::{detached, exception},
    loader, selection,
};

/// A kept dimension's name, its length, its labels and their NumPy type if they are times.
type Dimension = (String, u64, Option<Vec<Py<PyAny>>>, Option<String>);

/// A variable's name, its kept dimensions, and the bytes of its count, mean, deviation, minimum and maximum.
type Variable<'py> = (String, Vec<Dimension>, Vec<Bound<'py, PyBytes>>);

#[pyclass(frozen, module = "zarrdirect._native")]
pub struct Statistics(zarrdirect::Statistics);

#[pymethods]
impl Statistics {
    #[new]
    fn new(json: &str) -> PyResult<Self> {
        zarrdirect::Statistics::from_json(json).map(Self).map_err(exception)
    }

    #[staticmethod]
    fn compute(
        source: &Bound<'_, PyAny>,
        names: Option<Vec<String>>,
        dim: Option<&Bound<'_, PyAny>>,
        sel: &Bound<'_, PyAny>,
        keep: Vec<Bound<'_, PyAny>>,
        options: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let mut builder =
            zarrdirect::statistics(loader::source(source)?).open_options(arguments::open_options(options)?);
        if let Some(decode_cf) = options.get_item("decode_cf")?.filter(|given| !given.is_none()) {
            builder = builder.decode_cf(decode_cf.is_truthy()?);
        }
        if let Some(names) = names {
            builder = builder.names(names);
        }
        if let Some(dim) = dim {
            builder = builder.dim(arguments::dim(dim)?);
        }
        for (dim, labels) in selection::sel(sel)? {
            builder = builder.sel(dim, labels);
        }
        for dim in keep {
            builder = builder.keep(arguments::dim(&dim)?);
        }
        detached(source.py(), || builder.compute().map(Self))
    }

    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        detached(py, || zarrdirect::Statistics::load(path).map(Self))
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        detached(py, || self.0.save(path))
    }

    fn __getnewargs__(&self) -> (String,) {
        (self.0.to_json(),)
    }

    #[getter]
    fn is_of_an_array(&self) -> bool {
        self.0.is_of_an_array()
    }

    fn variables<'py>(&self, py: Python<'py>) -> PyResult<Vec<Variable<'py>>> {
        let dimension = |dim: &KeptDimension| {
            let labels = dim
                .labels
                .as_ref()
                .map(|labels| labels.iter().map(|it| selection::label_object(py, it)).collect())
                .transpose()?;
            Ok((dim.name.clone(), dim.len, labels, dim.time_type.clone()))
        };
        let variables = self.0.variables().iter().map(|summary| {
            let count: Vec<u8> = summary.count.iter().flat_map(|count| count.to_ne_bytes()).collect();
            let floats = [&summary.mean, &summary.std, &summary.min, &summary.max];
            let floats = floats.map(|values| values.iter().flat_map(|value| value.to_ne_bytes()).collect());
            let tables = [count].into_iter().chain(floats).map(|bytes| PyBytes::new(py, &bytes)).collect();
            Ok((summary.name.clone(), summary.dims.iter().map(dimension).collect::<PyResult<_>>()?, tables))
        });
        variables.collect()
    }
}
