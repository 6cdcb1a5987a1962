//! Exchanges GPU memory with Python libraries: devices, streams, and the CUDA array interface.

use pyo3::{
    exceptions::{PyAttributeError, PyBufferError},
    prelude::*,
    types::{IntoPyDict, PyDict, PyTuple},
};
use zarrdirect::{
    DataType, Device, Tensor,
    internal::{self, Borrowed},
};

use crate::{
    calls::{detached, exception, invalid},
    exchange::{KeptObject, Purpose, dense_bytes},
};

/// The number that DLPack and the CUDA array interface use for the legacy default stream.
const LEGACY_STREAM: usize = 1;

/// The Python module that imports our tensors into JAX.
const JAX_MEMORY: &str = "zarrdirect._jax_memory";

/// Parses the name of a device. `"cuda"` is PyTorch's current device once PyTorch uses CUDA, and otherwise the
/// driver's.
pub fn device(name: &Bound<'_, PyAny>) -> PyResult<Device> {
    let device = name.str()?.to_cow()?.parse().map_err(exception)?;
    if device == Device::CurrentCuda
        && let Some(torch_cuda) = imported(name.py(), "torch.cuda")?
        && torch_cuda.call_method0("is_initialized")?.is_truthy()?
    {
        return Ok(Device::Cuda(torch_cuda.call_method0("current_device")?.extract()?));
    }
    Ok(device)
}

/// Returns the handle of a stream that is given as a number, or as an object of PyTorch, CuPy or `cuda.core`.
pub fn stream_handle(stream: &Bound<'_, PyAny>) -> PyResult<usize> {
    let handle = match stream.getattr_opt("__cuda_stream__")? {
        Some(protocol) if protocol.is_callable() => protocol.call0()?.get_item(1)?,
        Some(protocol) => protocol.get_item(1)?,
        None => stream.getattr_opt("cuda_stream")?.or(stream.getattr_opt("ptr")?).unwrap_or_else(|| stream.clone()),
    };
    handle.extract().map_err(|_| invalid(format!("{stream} is no CUDA stream or stream handle")))
}

/// Prevents the reuse of a tensor's memory until the queued work of the library that is taking it is done.
///
/// Waiting for the stream that a consumer names is not enough: PyTorch's `record_stream` skips memory that PyTorch did
/// not allocate, CuPy may destroy the stream, and JAX computes on another. So the memory waits for every stream. The
/// exception is JAX, whose compiler XLA captures CUDA graphs at any time, which an event on every stream would break.
/// There a small computation of JAX's own shows when its work is done.
pub fn hand_over(py: Python<'_>, tensor: &Tensor) -> PyResult<()> {
    if tensor.device() == Device::Cpu {
        return Ok(());
    }
    if !is_called_by_jax(py)? {
        // The call may wait for the device, if too many dropped tensors are still in use.
        return detached(py, || {
            tensor.record_unknown_stream();
            Ok(())
        });
    }
    tensor.record_fenced_use();
    if let Device::Cuda(ordinal) = tensor.device() {
        py.import(JAX_MEMORY)?.call_method1("recycle", (ordinal,))?;
    }
    Ok(())
}

/// Whether the calling Python code is JAX's, or takes the tensor on its behalf. No protocol names the consumer, so this
/// inspects the call stack.
fn is_called_by_jax(py: Python<'_>) -> PyResult<bool> {
    // A thread that another library's native code started has no frame.
    let Ok(frame) = py.import("sys")?.call_method0("_getframe") else { return Ok(false) };
    let module = frame.getattr("f_globals")?.call_method1("get", ("__name__",))?.str()?;
    let module = module.to_cow()?;
    Ok(module.starts_with("jax.") || module == JAX_MEMORY)
}

/// Returns how many tensors of a GPU JAX has dropped so far, and allows the reuse of the first `passed` of them.
#[pyfunction]
pub fn pass_fence(ordinal: u32, passed: u64) -> PyResult<u64> {
    Tensor::pass_fence(ordinal, passed).map_err(exception)
}

/// Refuses a number that DLPack does not allow as a CUDA stream.
pub fn check_dlpack_stream(stream: Option<i64>) -> PyResult<()> {
    match stream {
        None | Some(-1 | 1..) => Ok(()),
        Some(other) => {
            Err(PyBufferError::new_err(format!("{other} is no CUDA stream; the legacy default stream is 1")))
        }
    }
}

/// Runs `work` with `ordinal` as PyTorch's current device, if `object` is a tensor of PyTorch's.
///
/// PyTorch exports only from its current device. It keeps its own record of that, which pushing a context does not
/// change.
pub fn on_owners_device<T>(object: &Bound<'_, PyAny>, ordinal: u32, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    let py = object.py();
    let guard = match imported(py, "torch")? {
        Some(torch) if object.is_instance(&torch.getattr("Tensor")?)? => {
            torch.getattr("cuda")?.call_method1("device", (ordinal,))?
        }
        _ => return work(),
    };
    guard.call_method0("__enter__")?;
    let result = work();
    guard.call_method1("__exit__", (py.None(), py.None(), py.None()))?;
    result
}

/// Returns a module if the program has imported it, and never imports it.
pub fn imported<'py>(py: Python<'py>, name: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
    let module = py.import("sys")?.getattr("modules")?.call_method1("get", (name,))?;
    Ok((!module.is_none()).then_some(module))
}

/// Builds a tensor's `__cuda_array_interface__`.
pub fn array_interface<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyDict>> {
    if !matches!(tensor.device(), Device::Cuda(_)) {
        return Err(PyAttributeError::new_err("a tensor in host memory has no __cuda_array_interface__"));
    }
    hand_over(py, tensor)?;
    let dtype = match tensor.dtype() {
        DataType::DateTime(_) | DataType::TimeDelta(_) => DataType::Int64,
        dtype => dtype,
    };
    let interface = [("version", 3)].into_py_dict(py)?;
    interface.set_item("shape", PyTuple::new(py, tensor.shape())?)?;
    interface.set_item("typestr", internal::typestr(dtype))?;
    interface.set_item("data", (if tensor.nbytes() == 0 { 0 } else { tensor.as_ptr() as usize }, false))?;
    interface.set_item("strides", py.None())?;
    // The tensor is complete, so there is nothing to wait for.
    interface.set_item("stream", py.None())?;
    Ok(interface)
}

/// Borrows the memory that an object's `__cuda_array_interface__` describes.
pub fn borrow(object: &Bound<'_, PyAny>, interface: &Bound<'_, PyDict>, purpose: Purpose) -> PyResult<Borrowed> {
    let optional = |key| PyResult::Ok(interface.get_item(key)?.filter(|value| !value.is_none()));
    let required =
        |key| optional(key)?.ok_or_else(|| invalid(format!("the buffer's CUDA array interface has no {key:?}")));
    let (address, read_only): (usize, bool) = required("data")?.extract()?;
    if read_only && purpose != Purpose::TakeBytes || optional("mask")?.is_some() {
        return Err(invalid("the buffer is read-only, or masked"));
    }
    let (shape, typestr): (Vec<u64>, String) = (required("shape")?.extract()?, required("typestr")?.extract()?);
    let strides: Vec<i64> = optional("strides")?.map_or(Ok(Vec::new()), |strides| strides.extract())?;
    let (shape, dtype, strides) = if purpose == Purpose::Tensor {
        let dtype = internal::from_typestr(&typestr).or(typestr.ends_with("V2").then_some(DataType::BFloat16));
        let unknown =
            || invalid(format!("the buffer holds {typestr}, which is no number in this machine's byte order"));
        (shape, dtype.ok_or_else(unknown)?, strides)
    } else {
        let item = object.py().import("numpy")?.call_method1("dtype", (typestr,))?.getattr("itemsize")?.extract()?;
        (vec![dense_bytes(&shape, &strides, 1, item, purpose)?], DataType::UInt8, Vec::new())
    };
    // `None` should mean that no work is queued, but Numba also uses it for the default stream.
    let stream = optional("stream")?.map_or(Ok(LEGACY_STREAM), |stream| stream.extract())?;
    let owner = KeptObject::new(object);
    // SAFETY: the interface promises this memory and this stream for as long as its object lives.
    unsafe { Borrowed::from_cuda_array(address as u64, shape, dtype, &strides, Some(stream), owner) }.map_err(exception)
}
