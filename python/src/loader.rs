//! The loader, which `zarrdirect.Loader` wraps to give its batches their form and their framework.

mod options;

use std::ffi::OsStr;

use pyo3::{prelude::*, types::PyDict};
use zarrdirect::{Batch, internal};

use crate::{
    calls::{detached, exception, invalid},
    cuda,
    tensor::Tensor,
};

#[pyclass(frozen, module = "zarrdirect._native")]
pub struct Loader(zarrdirect::Loader);

#[pymethods]
impl Loader {
    #[new]
    fn new(
        source: &Bound<'_, PyAny>,
        fields: Vec<(String, Bound<'_, PyAny>)>,
        options: &Bound<'_, PyDict>,
        open_options: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let builder = options::builder(source, &fields, options, open_options)?;
        detached(source.py(), || builder.build().map(Self))
    }

    #[getter]
    fn names(&self) -> Vec<String> {
        self.0.names().to_vec()
    }

    #[getter]
    fn paths(&self) -> Vec<&OsStr> {
        self.0.paths().iter().map(|path| path.as_os_str()).collect()
    }

    #[getter]
    fn reads_an_array(&self) -> bool {
        self.0.reads_an_array()
    }

    #[getter]
    fn samples(&self) -> u64 {
        self.0.samples()
    }

    #[getter]
    fn epoch(&self) -> u64 {
        self.0.epoch()
    }

    fn batches(&self) -> u64 {
        self.0.len()
    }

    fn iter(&self, py: Python<'_>) -> PyResult<Batches> {
        detached(py, || Ok(Batches(self.0.iter())))
    }

    fn read(&self, numbers: &Bound<'_, PyAny>) -> PyResult<Vec<Tensor>> {
        let (py, numbers) = (numbers.py(), numbers.try_iter()?.map(|number| number?.extract()));
        let numbers = numbers.collect::<PyResult<Vec<i64>>>()?;
        detached(py, || self.0.read(&numbers).map(flatten))
    }

    fn set_epoch(&self, epoch: &Bound<'_, PyAny>) -> PyResult<()> {
        self.0.set_epoch(options::count("epoch", epoch)?);
        Ok(())
    }

    fn set_ranks(&self, rank: u64, world_size: u64) -> PyResult<()> {
        self.0.set_ranks(rank, world_size).map_err(exception)
    }

    fn state(&self) -> PyResult<String> {
        serde_json::to_string(&self.0.state_dict()).map_err(|cause| invalid(cause.to_string()))
    }

    fn load_state(&self, py: Python<'_>, state: &str) -> PyResult<()> {
        detached(py, || self.0.load_state_dict(&internal::parse_loader_state(state)?))
    }

    fn stats(&self) -> PyResult<String> {
        serde_json::to_string(&self.0.stats()).map_err(|cause| invalid(cause.to_string()))
    }

    fn record_stream(&self, stream: &Bound<'_, PyAny>) -> PyResult<()> {
        // SAFETY: the docs ask that the stream outlive the batches.
        unsafe { self.0.record_stream(cuda::stream_handle(stream)?) };
        Ok(())
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }

    fn __repr__(&self) -> String {
        format!("<zarrdirect.{:?}>", self.0)
    }
}

#[pyclass(module = "zarrdirect._native")]
pub struct Batches(zarrdirect::Batches);

#[pymethods]
impl Batches {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__(&mut self, py: Python<'_>) -> PyResult<Option<Vec<Tensor>>> {
        detached(py, || self.0.next().map(|batch| batch.map(flatten)).transpose())
    }
}

/// Each field's tensor on each device, and then the positions if there are any.
fn flatten(batch: Batch) -> Vec<Tensor> {
    let positions =
        batch.positions().into_iter().flat_map(|positions| [&positions.index, &positions.origin, &positions.padding]);
    batch.fields().flat_map(|(_, shards)| shards).chain(positions).cloned().map(Tensor).collect()
}
