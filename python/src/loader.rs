//! The loader, which `zarrdirect.Loader` wraps to give its batches their form and their framework.

mod options;

use std::ffi::OsStr;

pub use options::source;
use pyo3::{PyTraverseError, PyVisit, exceptions::PyException, prelude::*, types::PyDict};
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

    #[getter]
    fn ranks(&self) -> (u64, u64) {
        self.0.ranks()
    }

    fn batches(&self) -> u64 {
        self.0.len()
    }

    /// A pass, which gives what `finish` makes of each batch's list of tensors, or else that list.
    #[pyo3(signature = (finish = None))]
    fn iter(&self, py: Python<'_>, finish: Option<Py<PyAny>>) -> PyResult<Batches> {
        Ok(Batches { batches: detached(py, || Ok(self.0.iter()))?, finish })
    }

    fn read(&self, numbers: &Bound<'_, PyAny>) -> PyResult<Vec<Tensor>> {
        let py = numbers.py();
        let numbers = numbers.try_iter()?.map(|number| number?.extract());
        let numbers = numbers.collect::<PyResult<Vec<i64>>>()?;
        detached(py, || self.0.read(&numbers).map(|batch| flatten(&batch)))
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
pub struct Batches {
    batches: zarrdirect::Batches,
    finish: Option<Py<PyAny>>,
}

#[pymethods]
impl Batches {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    /// The pass moves on only after `finish` has returned, since a signal's handler may raise in any Python code.
    fn __next__<'py>(&mut self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let batches = &mut self.batches;
        let Some(tensors) = detached(py, || batches.peek().map(|batch| batch.map(flatten)).transpose())? else {
            return Ok(None);
        };
        let tensors = tensors.into_pyobject(py)?;
        let finished = match &self.finish {
            Some(finish) => finish.bind(py).call1((tensors,)),
            None => Ok(tensors),
        };
        match &finished {
            Ok(_) => batches.pass_over(1),
            Err(error) if error.is_instance_of::<PyException>(py) => batches.discard(),
            Err(_) => {}
        }
        finished.map(Some)
    }

    fn __length_hint__(&self) -> usize {
        self.batches.size_hint().0
    }

    fn skip(&mut self, count: &Bound<'_, PyAny>) -> PyResult<()> {
        self.batches.pass_over(options::count("count", count)?);
        Ok(())
    }

    #[getter]
    fn last_batch(&self) -> (u64, u64) {
        self.batches.last_batch()
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.finish)
    }

    fn __clear__(&mut self) {
        self.finish = None;
    }
}

/// Each field's tensor on each device, and then the positions if there are any.
fn flatten(batch: &Batch) -> Vec<Tensor> {
    let positions =
        batch.positions().into_iter().flat_map(|positions| [&positions.index, &positions.origin, &positions.padding]);
    batch.fields().flat_map(|(_, shards)| shards).chain(positions).cloned().map(Tensor).collect()
}
