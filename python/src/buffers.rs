//! The memory of other libraries' objects, to be read into.

use std::sync::Arc;

use dlpark::{
    DlpackFlags,
    ffi::{DLDeviceType, DLManagedTensor, DLManagedTensorVersioned},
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
    tensor::{LEGACY, VERSIONED},
};

const READ_ONLY: &str = "the buffer is read-only";

/// The memory of a NumPy array, a DLPack tensor, a CUDA array, or an object with the buffer protocol.
pub fn borrow(object: &Bound<'_, PyAny>) -> PyResult<Borrowed> {
    let numpy = object.py().import("numpy")?;
    // NumPy comes first, since it offers neither times nor bfloat16 by DLPack.
    if object.is_instance(&numpy.getattr("ndarray")?)? {
        return from_numpy(object, true);
    }
    if object.hasattr("__dlpack__")? {
        return match object
            .getattr_opt("__dlpack_device__")?
            .map(|device| device.call0()?.extract::<(u32, u32)>())
            .transpose()?
        {
            Some((kind, ordinal)) if [DLDeviceType::CUDA.0, DLDeviceType::CUDAMANAGED.0].contains(&kind) => {
                Borrowed::on_stream(ordinal, |stream| from_dlpack(object, Some(stream))).map_err(exception)?
            }
            _ => from_dlpack(object, None),
        };
    }
    if let Some(interface) = object.getattr_opt("__cuda_array_interface__")? {
        return cuda::borrow(object, interface.cast()?);
    }
    let view = PyMemoryView::from(object)
        .map_err(|_| invalid(format!("{} is no array, tensor or buffer", object.get_type())))?;
    let array = numpy.call_method1("asarray", (view,))?;
    let plain_bytes = array.getattr("itemsize")?.eq(1)? && array.getattr("ndim")?.eq(1)?;
    from_numpy(&array, !plain_bytes)
}

fn from_numpy(array: &Bound<'_, PyAny>, typed: bool) -> PyResult<Borrowed> {
    let (interface, dtype) = (array.getattr("__array_interface__")?, array.getattr("dtype")?);
    let (address, read_only): (usize, bool) = interface.get_item("data")?.extract()?;
    if read_only {
        return Err(invalid(READ_ONLY));
    }
    if !array.getattr("flags")?.getattr("c_contiguous")?.is_truthy()? {
        return Err(invalid("the buffer is not C-contiguous"));
    }
    let known = match internal::from_typestr(&interface.get_item("typestr")?.extract::<String>()?) {
        Some(known) => known,
        None if dtype.getattr("name")?.eq("bfloat16")? => DataType::BFloat16,
        None if !typed => DataType::UInt8,
        None => {
            return Err(invalid(format!("the buffer holds {dtype}, which is no number in this machine's byte order")));
        }
    };
    let (len, shape) = (array.getattr("nbytes")?.extract()?, array.getattr("shape")?.extract()?);
    let owner = Arc::new(array.clone().unbind());
    // SAFETY: a writeable contiguous array spans `nbytes`, and NumPy does not resize one that is referred to.
    Ok(unsafe { Borrowed::new(address as *mut u8, len, Device::Cpu, typed.then_some((shape, known)), owner) })
}

fn from_dlpack(object: &Bound<'_, PyAny>, stream: Option<usize>) -> PyResult<Borrowed> {
    let py = object.py();
    let legacy = stream.map(|stream| ("stream", stream)).into_py_dict(py)?;
    let versioned = legacy.copy()?;
    versioned.set_item("max_version", (1, 0))?;
    let capsule = match object.call_method("__dlpack__", (), Some(&versioned)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => object.call_method("__dlpack__", (), Some(&legacy))?,
        capsule => capsule?,
    };
    let capsule = capsule.cast_into::<PyCapsule>()?;
    // The capsule is kept as it is, so its own destructor gives the tensor back when the read is over.
    let owner = Arc::new(capsule.clone().unbind());
    // SAFETY: a capsule of either name holds a valid managed tensor of that kind for as long as it lives.
    unsafe {
        let tensor = match capsule.pointer_checked(Some(VERSIONED)) {
            Ok(managed) => match managed.cast::<DLManagedTensorVersioned>().as_ref() {
                managed if managed.version.major != 1 => {
                    return Err(invalid("the buffer uses an unknown version of DLPack"));
                }
                managed if managed.flags.intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED) => {
                    return Err(invalid(READ_ONLY));
                }
                managed => &managed.dl_tensor,
            },
            Err(_) => &capsule.pointer_checked(Some(LEGACY))?.cast::<DLManagedTensor>().as_ref().dl_tensor,
        };
        Borrowed::from_dlpack(tensor, owner).map_err(exception)
    }
}
