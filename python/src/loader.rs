//! The loader, which `zarrdirect.Loader` wraps to give its batches their form and their framework.

mod box_function;
mod options;

use std::{ffi::OsStr, sync::Arc};

use box_function::BoxFunction;
pub use options::source;
use pyo3::{PyTraverseError, PyVisit, exceptions::PyException, prelude::*, types::PyDict};
use zarrdirect::{Batch, Csr, internal};

use crate::{
    calls::{detached, exception, invalid},
    cuda, selection,
    tensor::Tensor,
};

/// The native loader, and its function of boxes if it has one.
#[pyclass(frozen, module = "zarrdirect._native")]
pub struct Loader(zarrdirect::Loader, Option<Arc<BoxFunction>>);

/// Runs `work` without the GIL. An exception of the loader's function of boxes is raised as it is.
fn calling<T: Send>(
    py: Python<'_>,
    boxes: &Option<Arc<BoxFunction>>,
    work: impl FnOnce() -> zarrdirect::Result<T> + Send,
) -> PyResult<T> {
    detached(py, work).map_err(|error| boxes.iter().fold(error, |error, boxes| boxes.cause_of(error)))
}

#[pymethods]
impl Loader {
    #[new]
    fn new(
        source: &Bound<'_, PyAny>,
        fields: Vec<(String, Bound<'_, PyAny>)>,
        options: &Bound<'_, PyDict>,
        open_options: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let mut builder = options::builder(source, &fields, options, open_options)?;
        let boxes = options.get_item("boxes")?.filter(|boxes| boxes.is_callable()).map(BoxFunction::new).map(Arc::new);
        if let Some(boxes) = boxes.clone() {
            builder = builder.boxes_by_epoch(move |epoch| boxes.call(epoch));
        }
        Ok(Self(calling(source.py(), &boxes, || builder.build())?, boxes))
    }

    #[getter]
    fn names(&self) -> Vec<String> {
        self.0.names().to_vec()
    }

    /// The paths that open the stores again, by the name of their source. A lone source has the name `None`.
    #[getter]
    fn paths(&self) -> Vec<(Option<&str>, Vec<&OsStr>)> {
        self.0.sides().map(|(side, paths, _)| (side, paths.iter().map(|path| path.as_os_str()).collect())).collect()
    }

    #[getter]
    fn sources(&self) -> Vec<(Option<&str>, Vec<String>)> {
        self.0.sides().map(|(side, _, locations)| (side, locations.to_vec())).collect()
    }

    #[getter]
    fn episodes(&self) -> Vec<(u64, u64)> {
        self.0.episodes().iter().map(|episode| (episode.start, episode.end)).collect()
    }

    /// The name of each tensor of positions, which follow the fields' tensors in a batch that has them.
    #[getter]
    fn position_names(&self) -> Vec<&str> {
        let (has_episodes, has_masks) = self.0.has_episode_positions();
        let masks = self.0.names().iter().filter(|_| has_masks).map(|_| "inside");
        ["index", "origin", "padding"].into_iter().chain(has_episodes.then_some("episode")).chain(masks).collect()
    }

    #[getter]
    fn reads_an_array(&self) -> bool {
        self.0.reads_an_array()
    }

    #[getter]
    fn samples(&self, py: Python<'_>) -> PyResult<u64> {
        calling(py, &self.1, || self.0.prepare(false).map(|()| self.0.samples()))
    }

    #[getter]
    fn epoch(&self) -> u64 {
        self.0.epoch()
    }

    #[getter]
    fn ranks(&self) -> (u64, u64) {
        self.0.ranks()
    }

    fn batches(&self, py: Python<'_>) -> PyResult<u64> {
        calling(py, &self.1, || self.0.prepare(false).map(|()| self.0.len()))
    }

    /// Begins a pass, which gives what `finish` makes of each batch's list of tensors, or else that list.
    #[pyo3(signature = (finish = None))]
    fn iter(&self, py: Python<'_>, finish: Option<Py<PyAny>>) -> PyResult<Batches> {
        Ok(Batches { batches: calling(py, &self.1, || self.0.prepare(true).map(|()| self.0.iter()))?, finish })
    }

    #[pyo3(signature = (numbers, draw = None))]
    fn read(&self, numbers: &Bound<'_, PyAny>, draw: Option<u64>) -> PyResult<Vec<BatchValue>> {
        let py = numbers.py();
        let numbers = numbers.try_iter()?.map(|number| number?.extract());
        let numbers = numbers.collect::<PyResult<Vec<i64>>>()?;
        calling(py, &self.1, || self.0.read(&numbers, draw).map(|batch| flatten(&batch)))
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
        calling(py, &self.1, || self.0.load_state_dict(&internal::parse_loader_state(state)?))
    }

    fn stats(&self) -> PyResult<String> {
        serde_json::to_string(&self.0.stats()).map_err(|cause| invalid(cause.to_string()))
    }

    fn categories(&self, py: Python<'_>, field: &str) -> PyResult<Option<Vec<Py<PyAny>>>> {
        let categories = detached(py, || self.0.categories(field))?;
        categories.map(|labels| labels.iter().map(|label| selection::label_object(py, label)).collect()).transpose()
    }

    fn record_stream(&self, stream: &Bound<'_, PyAny>) -> PyResult<()> {
        // SAFETY: the docs ask that the stream outlive the batches.
        unsafe { self.0.record_stream(cuda::stream_handle(stream)?) };
        Ok(())
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(self.1.as_ref().map(|boxes| &boxes.function))
    }

    fn __repr__(&self) -> String {
        format!("<zarrdirect.{:?}>", self.0)
    }
}

/// The iterator over one pass.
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

/// One value of a batch, as Python gets it. A sparse matrix is its data, indices, row starts and shape.
#[derive(IntoPyObject)]
enum BatchValue {
    Dense(Tensor),
    Sparse(Tensor, Tensor, Tensor, (u64, u64)),
}

/// Each field's value on each device, and then the positions if there are any.
fn flatten(batch: &Batch) -> Vec<BatchValue> {
    let positions = batch.positions().into_iter().flat_map(|positions| {
        let always = [&positions.index, &positions.origin, &positions.padding];
        always.into_iter().chain(&positions.episode).chain(&positions.inside)
    });
    let dense = |tensor: &zarrdirect::Tensor| BatchValue::Dense(Tensor(tensor.clone()));
    let sparse = |matrix: &Csr| {
        let [data, indices, indptr] = [&matrix.data, &matrix.indices, &matrix.indptr].map(|it| Tensor(it.clone()));
        BatchValue::Sparse(data, indices, indptr, matrix.shape.into())
    };
    let mut values = Vec::new();
    for (name, shards) in batch.fields() {
        match batch.csr(name) {
            Some(matrices) => values.extend(matrices.iter().map(sparse)),
            None => values.extend(shards.iter().map(dense)),
        }
    }
    values.extend(positions.map(dense));
    values
}
