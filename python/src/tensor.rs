//! The Python class of a read's result, and its export to other libraries.

use dlpark::{
    DlpackFlags,
    ffi::{DLManagedTensor, DLManagedTensorVersioned},
};
use pyo3::{
    exceptions::{PyAttributeError, PyBufferError, PyTypeError, PyValueError},
    ffi, intern,
    prelude::*,
    sync::PyOnceLock,
    types::{IntoPyDict, PyBytes, PyDict, PyTuple},
};
use zarrdirect::{DataType, Device, internal};

use crate::{
    arguments,
    calls::{detached, exception},
    cuda,
    exchange::{LEGACY, VERSIONED},
};

/// The result of a read: a dense array on one device, in C order and native byte order.
///
/// Convert it without a copy by `torch.from_dlpack(x)`, `jax.dlpack.from_dlpack(x)` or `x.numpy()`. Its memory is not
/// reused until the tensor and every such view of it are gone.
#[pyclass(frozen, module = "zarrdirect")]
pub struct Tensor(pub zarrdirect::Tensor);

#[pymethods]
impl Tensor {
    /// The length of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// The NumPy type of the elements.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        arguments::numpy_dtype(py, self.0.dtype())
    }

    /// The device that holds the elements: `"cpu"`, `"pinned"` or `"cuda:N"`.
    #[getter]
    fn device(&self) -> String {
        self.0.device().to_string()
    }

    /// The number of dimensions.
    #[getter]
    fn ndim(&self) -> usize {
        self.0.shape().len()
    }

    /// The size of all the elements, in bytes.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.nbytes()
    }

    /// Returns the values as a NumPy array, which shares a CPU tensor's memory and is a copy of a GPU tensor. bfloat16
    /// needs the `ml_dtypes` package.
    pub fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let tensor = self.on_host(py)?;
        // The program may start an asynchronous upload from a view of pinned memory.
        cuda::hand_over(py, &tensor)?;
        static AS_ARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        // The import happens outside the lock, since a child that is forked meanwhile would find the lock held.
        let as_array = match AS_ARRAY.get(py) {
            Some(known) => known,
            None => {
                let found = py.import("numpy")?.getattr("asarray")?.unbind();
                AS_ARRAY.get_or_init(py, || found)
            }
        };
        let array = as_array.bind(py).call1((HostView(tensor),))?;
        match self.0.dtype() {
            DataType::BFloat16 => array.call_method1("view", (py.import("ml_dtypes")?.getattr("bfloat16")?,)),
            _ => Ok(array),
        }
    }

    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if copy == Some(false) && matches!(self.0.device(), Device::Cuda(_)) {
            return Err(PyValueError::new_err("a tensor on a GPU cannot become a NumPy array without a copy"));
        }
        py.import("numpy")?.call_method1(if copy == Some(true) { "array" } else { "asarray" }, (self.numpy(py)?, dtype))
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let on_gpu = |tensor: &zarrdirect::Tensor| matches!(tensor.device(), Device::Cuda(_));
        let tensor = match dl_device.filter(|&device| device != self.__dlpack_device__()) {
            Some(device) if device == internal::dlpack_device(Device::Cpu) && copy != Some(false) => {
                self.on_host(py)?
            }
            Some(device) => {
                return Err(PyBufferError::new_err(format!(
                    "the tensor is on {}, not on DLPack device {device:?}",
                    self.0.device()
                )));
            }
            None if copy == Some(true) => detached(py, || internal::copy_tensor(&self.0))?,
            None if on_gpu(&self.0) => self.0.clone(),
            None => self.on_host(py)?,
        };
        if !on_gpu(&self.0) && stream.is_some_and(|stream| stream != -1) {
            return Err(PyValueError::new_err("a tensor in host memory has no stream"));
        }
        if on_gpu(&tensor) {
            cuda::check_dlpack_stream(stream)?;
        }
        // The tensor is complete, so the consumer's stream need not wait. Only the reuse of its memory must.
        cuda::hand_over(py, &tensor)?;
        let is_copy = copy == Some(true) || tensor.device() != self.0.device();
        let (name, managed) = match max_version {
            Some((1.., _)) => {
                let managed = tensor.into_dlpack();
                // SAFETY: the export is a versioned tensor, which nobody else has seen yet.
                unsafe {
                    managed.cast::<DLManagedTensorVersioned>().as_mut().flags.set(DlpackFlags::IS_COPIED, is_copy)
                };
                (VERSIONED, managed)
            }
            _ => (LEGACY, tensor.into_dlpack_legacy()),
        };
        // SAFETY: the name is static, and matches the kind of managed tensor, as `release` expects.
        unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(managed.as_ptr(), name.as_ptr(), Some(release))) }
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        cuda::array_interface(py, &self.0)
    }

    /// The method that `jax.numpy.asarray` calls for a tensor on a GPU. JAX would otherwise use the CUDA array
    /// interface, and not keep the tensor alive.
    #[getter]
    fn __jax_array__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        if !matches!(this.get().0.device(), Device::Cuda(_)) || cuda::imported(this.py(), "jax")?.is_none() {
            return Err(PyAttributeError::new_err("only a tensor on a GPU has __jax_array__, once JAX is imported"));
        }
        let from_dlpack = this.py().import("jax.dlpack")?.getattr("from_dlpack")?;
        this.py().import("functools")?.call_method1("partial", (from_dlpack, this))
    }

    /// Declares that work on a CUDA stream uses the tensor, so that its memory is not reused before that work is done.
    ///
    /// Exporting the tensor to a framework already declares this for all streams. `stream` is a handle, or a stream of
    /// PyTorch or CuPy, and must outlive the tensor.
    fn record_stream(&self, stream: &Bound<'_, PyAny>) -> PyResult<()> {
        let handle = cuda::stream_handle(stream)?;
        detached(stream.py(), || {
            // SAFETY: the caller keeps the stream for as long as it keeps the tensor, which the docs ask of it.
            unsafe { self.0.record_stream(handle) };
            Ok(())
        })
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        internal::dlpack_device(self.0.device())
    }

    fn __len__(&self) -> PyResult<usize> {
        self.0
            .shape()
            .first()
            .map(|&length| length as usize)
            .ok_or_else(|| PyTypeError::new_err("a 0-d tensor has no length"))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let state = (
            PyBytes::new(py, self.on_host(py)?.as_bytes().map_err(exception)?),
            self.0.shape(),
            self.0.dtype().to_string(),
        );
        (py.import("zarrdirect._native")?.getattr("restore_tensor")?, state).into_pyobject(py)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("<zarrdirect.Tensor {} {} on {}>", self.shape(py)?, self.0.dtype(), self.0.device()))
    }
}

impl Tensor {
    fn on_host(&self, py: Python<'_>) -> PyResult<zarrdirect::Tensor> {
        match self.0.device() {
            Device::Cpu => Ok(self.0.clone()),
            _ => detached(py, || self.0.to_host()),
        }
    }
}

/// Frees the tensor of a capsule that no consumer has taken. A consumer that takes it renames the capsule.
unsafe extern "C" fn release(capsule: *mut ffi::PyObject) {
    // SAFETY: under each name the capsule holds that kind of managed tensor, whose deleter has not been called.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, VERSIONED.as_ptr()) == 1 {
            let managed = ffi::PyCapsule_GetPointer(capsule, VERSIONED.as_ptr()).cast::<DLManagedTensorVersioned>();
            (*managed).deleter.into_iter().for_each(|delete| delete(managed));
        } else if ffi::PyCapsule_IsValid(capsule, LEGACY.as_ptr()) == 1 {
            let managed = ffi::PyCapsule_GetPointer(capsule, LEGACY.as_ptr()).cast::<DLManagedTensor>();
            (*managed).deleter.into_iter().for_each(|delete| delete(managed));
        }
    }
}

/// Returns the address of a tensor's first element. This does not count as an export, so it does not delay the memory's
/// reuse.
#[pyfunction]
pub fn address(tensor: &Tensor) -> usize {
    tensor.0.as_ptr() as usize
}

/// Unpickles a tensor, on the CPU.
#[pyfunction]
pub fn restore_tensor(bytes: &[u8], shape: Vec<u64>, dtype: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    internal::tensor_from_bytes(bytes, shape, arguments::dtype(dtype)?).map(Tensor).map_err(exception)
}

/// Exposes a host tensor to NumPy, whose array then keeps the tensor alive.
#[pyclass(frozen, module = "zarrdirect._native")]
struct HostView(zarrdirect::Tensor);

#[pymethods]
impl HostView {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = [(intern!(py, "version"), 3)].into_py_dict(py)?;
        interface.set_item(intern!(py, "shape"), PyTuple::new(py, self.0.shape())?)?;
        interface.set_item(intern!(py, "typestr"), internal::typestr(self.0.dtype()))?;
        interface.set_item(intern!(py, "data"), (self.0.as_ptr() as usize, false))?;
        Ok(interface)
    }
}
