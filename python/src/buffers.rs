//! Borrows the memory of other libraries' Python objects, to read into it or to write it to a file.

use std::sync::Arc;

use dlpark::{
    DlpackFlags,
    ffi::{DLDataType, DLDataTypeCode, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned, DLTensor},
};
use pyo3::{
    exceptions::PyTypeError,
    prelude::*,
    types::{IntoPyDict, PyCapsule, PyMemoryView},
};
use zarrdirect::{
    DataType, Device,
    internal::{self, Borrowed},
};

use crate::{
    calls::{exception, invalid},
    cuda,
    exchange::{KeptObject, LEGACY, NOT_C_CONTIGUOUS, NOT_CONTIGUOUS, Purpose, VERSIONED, dense_bytes},
};

const READ_ONLY: &str = "the buffer is read-only";

/// Borrows the memory of a NumPy array, a DLPack tensor, a CUDA array or an object with the buffer protocol, as the
/// output of a read.
pub fn borrow(object: &Bound<'_, PyAny>) -> PyResult<Borrowed> {
    borrow_for(object, Purpose::Tensor)
}

/// Borrows memory like [`borrow`], for the given `purpose`.
pub fn borrow_for(object: &Bound<'_, PyAny>, purpose: Purpose) -> PyResult<Borrowed> {
    let numpy = object.py().import("numpy")?;
    // NumPy is handled first, since it exports neither times nor bfloat16 through DLPack.
    if object.is_instance(&numpy.getattr("ndarray")?)? {
        return if purpose == Purpose::Tensor { from_numpy(object, true) } else { bytes_of_numpy(object, purpose) };
    }
    // The legacy DLPack capsule that JAX and others export has no flag to say that an array is immutable.
    if purpose != Purpose::TakeBytes && is_jax_array(object)? {
        return Err(invalid("the buffer is a JAX array, which is read-only"));
    }
    if let Ok(view) = PyMemoryView::from(object) {
        if purpose != Purpose::Tensor {
            return bytes_of_numpy(&numpy.call_method1("asarray", (view,))?, purpose);
        }
        if view.getattr("readonly")?.is_truthy()? {
            return Err(invalid(READ_ONLY));
        }
    }
    if object.hasattr("__dlpack__")? {
        return match object
            .getattr_opt("__dlpack_device__")?
            .map(|device| device.call0()?.extract::<(u32, u32)>())
            .transpose()?
        {
            Some((kind, ordinal)) if [DLDeviceType::CUDA.0, DLDeviceType::CUDAMANAGED.0].contains(&kind) => {
                let lend = |stream| from_dlpack(object, Some(stream), purpose);
                cuda::on_owners_device(object, ordinal, || Borrowed::on_stream(ordinal, lend).map_err(exception)?)
            }
            _ => from_dlpack(object, None, purpose),
        };
    }
    if let Some(interface) = object.getattr_opt("__cuda_array_interface__")? {
        return cuda::borrow(object, interface.cast()?, purpose);
    }
    if purpose != Purpose::Tensor {
        return Err(PyTypeError::new_err(format!("{} is no array, tensor or buffer", object.get_type())));
    }
    let view = PyMemoryView::from(object)
        .map_err(|_| invalid(format!("{} is no array, tensor or buffer", object.get_type())))?;
    let array = numpy.call_method1("asarray", (view,))?;
    let plain_bytes = array.getattr("itemsize")?.eq(1)? && array.getattr("ndim")?.eq(1)?;
    from_numpy(&array, !plain_bytes)
}

fn is_jax_array(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    let Some(jax) = cuda::imported(object.py(), "jax")? else { return Ok(false) };
    // Another thread may be half way through importing JAX, so the attribute may be missing.
    jax.getattr_opt("Array")?.map_or(Ok(false), |array| object.is_instance(&array))
}

/// Borrows a NumPy array of any type as plain bytes.
fn bytes_of_numpy(array: &Bound<'_, PyAny>, purpose: Purpose) -> PyResult<Borrowed> {
    let (address, read_only): (usize, bool) = array.getattr("__array_interface__")?.get_item("data")?.extract()?;
    if read_only && purpose != Purpose::TakeBytes {
        return Err(invalid(READ_ONLY));
    }
    let (flag, refusal) =
        if purpose == Purpose::FillRows { ("c_contiguous", NOT_C_CONTIGUOUS) } else { ("forc", NOT_CONTIGUOUS) };
    if !array.getattr("flags")?.getattr(flag)?.is_truthy()? {
        return Err(invalid(refusal));
    }
    if array.getattr("dtype")?.getattr("hasobject")?.is_truthy()? {
        return Err(invalid("the buffer holds references to Python objects"));
    }
    let len = array.getattr("nbytes")?.extract()?;
    let owner = KeptObject::new(array);
    // SAFETY: as in `from_numpy`. Read-only memory is only looked at.
    Ok(unsafe { Borrowed::new(address as *mut u8, len, Device::Cpu, None, owner) })
}

/// Borrows a DLPack tensor of any type as plain bytes.
///
/// # Safety
///
/// As for [`Borrowed::from_dlpack`].
unsafe fn bytes_of_dlpack(tensor: &DLTensor, owner: Arc<dyn Send + Sync>, purpose: Purpose) -> PyResult<Borrowed> {
    let bits = u64::from(tensor.dtype.bits) * u64::from(tensor.dtype.lanes);
    if !bits.is_multiple_of(8) {
        return Err(invalid(format!("the buffer's elements have {bits} bits, which is no whole number of bytes")));
    }
    let numbers = |start: *mut i64| match start.is_null() {
        true => &[],
        // SAFETY: in a valid tensor, `shape` and `strides` are null or point to `ndim` numbers.
        false => unsafe { std::slice::from_raw_parts(start, tensor.ndim as usize) },
    };
    let shape: Vec<u64> = numbers(tensor.shape).iter().map(|&length| length as u64).collect();
    let mut len = dense_bytes(&shape, numbers(tensor.strides), bits / 8, bits / 8, purpose)? as i64;
    let dtype = DLDataType { code: DLDataTypeCode::UINT, bits: 8, lanes: 1 };
    let flat = DLTensor { ndim: 1, dtype, shape: &mut len, strides: std::ptr::null_mut(), ..*tensor };
    // SAFETY: `flat` describes the same bytes.
    unsafe { Borrowed::from_dlpack(&flat, owner) }.map_err(exception)
}

/// Borrows a NumPy array as a tensor. Unless it is `typed`, it fits any shape and type of its size.
fn from_numpy(array: &Bound<'_, PyAny>, typed: bool) -> PyResult<Borrowed> {
    let interface = array.getattr("__array_interface__")?;
    let dtype = array.getattr("dtype")?;
    let (address, read_only): (usize, bool) = interface.get_item("data")?.extract()?;
    if read_only {
        return Err(invalid(READ_ONLY));
    }
    if !array.getattr("flags")?.getattr("c_contiguous")?.is_truthy()? {
        return Err(invalid(NOT_C_CONTIGUOUS));
    }
    let known = match internal::from_typestr(&interface.get_item("typestr")?.extract::<String>()?) {
        Some(known) => known,
        None if dtype.getattr("name")?.eq("bfloat16")? => DataType::BFloat16,
        None if !typed => DataType::UInt8,
        None => {
            return Err(invalid(format!("the buffer holds {dtype}, which is no number in this machine's byte order")));
        }
    };
    let len = array.getattr("nbytes")?.extract()?;
    let shape = array.getattr("shape")?.extract()?;
    let owner = KeptObject::new(array);
    // SAFETY: a writeable contiguous array spans `nbytes`, and NumPy does not resize one that is referred to.
    Ok(unsafe { Borrowed::new(address as *mut u8, len, Device::Cpu, typed.then_some((shape, known)), owner) })
}

/// Borrows an object's memory through `__dlpack__`. A producer on a GPU makes `stream` wait for its own work.
fn from_dlpack(object: &Bound<'_, PyAny>, stream: Option<usize>, purpose: Purpose) -> PyResult<Borrowed> {
    let py = object.py();
    let legacy = stream.map(|stream| ("stream", stream)).into_py_dict(py)?;
    let versioned = legacy.copy()?;
    versioned.set_item("max_version", (1, 0))?;
    let capsule = match object.call_method("__dlpack__", (), Some(&versioned)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => object.call_method("__dlpack__", (), Some(&legacy))?,
        capsule => capsule?,
    };
    let capsule = capsule.cast_into::<PyCapsule>()?;
    // The capsule is not consumed, so its own destructor releases the tensor when the read is over.
    let owner = KeptObject::new(&capsule);
    // SAFETY: a capsule of either name holds a valid managed tensor of that kind for as long as it lives.
    unsafe {
        let tensor = match capsule.pointer_checked(Some(VERSIONED)) {
            Ok(managed) => match managed.cast::<DLManagedTensorVersioned>().as_ref() {
                managed if managed.version.major != 1 => {
                    return Err(invalid("the buffer uses an unknown version of DLPack"));
                }
                managed
                    if purpose != Purpose::TakeBytes
                        && managed.flags.intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED) =>
                {
                    return Err(invalid(READ_ONLY));
                }
                managed => &managed.dl_tensor,
            },
            Err(_) => &capsule.pointer_checked(Some(LEGACY))?.cast::<DLManagedTensor>().as_ref().dl_tensor,
        };
        match purpose {
            Purpose::Tensor => Borrowed::from_dlpack(tensor, owner).map_err(exception),
            _ => bytes_of_dlpack(tensor, owner, purpose),
        }
    }
}
