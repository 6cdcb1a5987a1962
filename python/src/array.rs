//! The Python class `Array`.

use pyo3::{exceptions::PyTypeError, prelude::*, types::PyTuple};
use zarrdirect::{ReadBuilder, Selection, internal, internal::Borrowed};

use crate::{
    arguments, buffers,
    calls::{detached, from_json, invalid},
    future::Future,
    recipe::Recipe,
    selection::{selection, selections},
    tensor::Tensor,
};

type Argument<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// A Zarr array, or one array of several stores joined along a dimension.
///
/// Index it as a NumPy array to read a `Tensor`. Index lists apply axis by axis, and keep their order and repeats.
/// Any number of threads may read through it at once.
#[pyclass(frozen, module = "zarrdirect")]
pub struct Array {
    pub array: zarrdirect::Array,
    pub recipe: Recipe,
}

#[pymethods]
impl Array {
    /// The length of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.array.shape())
    }

    /// The number of dimensions.
    #[getter]
    fn ndim(&self) -> usize {
        self.array.shape().len()
    }

    /// The NumPy type that a read gives unless it asks for another.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        arguments::numpy_dtype(py, self.array.dtype())
    }

    /// The shape of a chunk: of an inner chunk, if the array is sharded.
    #[getter]
    fn chunks<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.array.chunks())
    }

    /// The shape of a shard, or `None` if the array is not sharded.
    #[getter]
    fn shards<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        self.array.shards().map(|shape| PyTuple::new(py, shape)).transpose()
    }

    /// The name of each dimension, or `None` for one that has none.
    #[getter]
    fn dims<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.array.dims())
    }

    /// The attributes, of the first store if there are several.
    #[getter]
    fn attrs<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        from_json(py, &internal::array_attributes(&self.array))
    }

    /// Reads a selection, or with none the whole array.
    ///
    /// `sel` selects by label, as in xarray: `sel={"time": "2020-02", "level": [850, 500]}`.
    /// `device` overrides the handle's, and `dtype` casts as NumPy's `astype` does. `out` is a C-contiguous array,
    /// tensor or buffer of the result's shape and type to read into. The returned tensor is then a view of it.
    #[pyo3(signature = (selection=None, *, sel=None, device=None, dtype=None, out=None))]
    fn read(
        &self,
        py: Python<'_>,
        selection: Argument,
        sel: Argument,
        device: Argument,
        dtype: Argument,
        out: Argument,
    ) -> PyResult<Tensor> {
        wait(py, by_label(self.select(selection)?, sel)?, device, dtype, out)
    }

    /// Reads selections of one shape, stacked on a new first axis. A chunk that several need is decoded once.
    #[pyo3(signature = (selections, *, sel=None, device=None, dtype=None, out=None))]
    fn read_batch(
        &self,
        selections: &Bound<'_, PyAny>,
        sel: Argument,
        device: Argument,
        dtype: Argument,
        out: Argument,
    ) -> PyResult<Tensor> {
        wait(
            selections.py(),
            by_label(self.array.select_batch(self::selections(selections)?), sel)?,
            device,
            dtype,
            out,
        )
    }

    /// Starts `read` in the background, and returns its `Future`.
    #[pyo3(signature = (selection=None, *, sel=None, device=None, dtype=None, out=None))]
    fn submit(
        &self,
        py: Python<'_>,
        selection: Argument,
        sel: Argument,
        device: Argument,
        dtype: Argument,
        out: Argument,
    ) -> PyResult<Future> {
        let (read, out) = configure(by_label(self.select(selection)?, sel)?, device, dtype, out)?;
        detached(py, || zarrdirect::internal::start_read(read, out, false).map(Future))
    }

    /// Returns the work done so far: `bytes_read`, `bytes_decoded`, `chunks_cpu`, `chunks_gpu` and more.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        from_json(py, &serde_json::to_string(&self.array.stats()).map_err(|cause| invalid(cause.to_string()))?)
    }

    /// Closes the handle, so that later reads fail. Tensors stay valid.
    fn close(&self, py: Python<'_>) {
        py.detach(|| self.array.close());
    }

    fn __getitem__(&self, selection: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        wait(selection.py(), self.select(Some(selection))?, None, None, None)
    }

    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(&self, py: Python<'py>, dtype: Argument, copy: Option<bool>) -> PyResult<Bound<'py, PyAny>> {
        if copy == Some(false) {
            return Err(invalid("a stored array cannot become a NumPy array without being read"));
        }
        wait(py, self.select(None)?.device(zarrdirect::Device::Cpu), None, dtype, None)?.numpy(py)
    }

    fn __len__(&self) -> PyResult<usize> {
        self.array
            .shape()
            .first()
            .map(|&length| length as usize)
            .ok_or_else(|| PyTypeError::new_err("a 0-d array has no length"))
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
        format!("<zarrdirect.{:?}>", self.array)
    }
}

impl Array {
    fn select(&self, given: Argument) -> PyResult<ReadBuilder<'_>> {
        Ok(self.array.select(given.map_or(Ok(Selection::all()), selection)?))
    }
}

fn by_label<'a>(read: ReadBuilder<'a>, sel: Argument) -> PyResult<ReadBuilder<'a>> {
    let entries = sel.map(crate::selection::sel).transpose()?.unwrap_or_default();
    Ok(entries.into_iter().fold(read, |read, (dim, labels)| read.sel(dim, labels)))
}

fn configure<'a>(
    mut read: ReadBuilder<'a>,
    device: Argument,
    dtype: Argument,
    out: Argument,
) -> PyResult<(ReadBuilder<'a>, Option<Borrowed>)> {
    if let Some(device) = device {
        read = read.device(crate::cuda::device(device)?);
    }
    if let Some(dtype) = dtype {
        read = read.dtype(arguments::dtype(dtype)?);
    }
    Ok((read, out.map(buffers::borrow).transpose()?))
}

fn wait(py: Python<'_>, read: ReadBuilder<'_>, device: Argument, dtype: Argument, out: Argument) -> PyResult<Tensor> {
    let (read, out) = configure(read, device, dtype, out)?;
    detached(py, || zarrdirect::internal::start_read(read, out, true)?.result().map(Tensor))
}
