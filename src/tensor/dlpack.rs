//! Exports tensors to other libraries and imports their buffers, by [DLPack](https://dmlc.github.io/dlpack/latest/).

use std::{ffi::c_void, ptr::NonNull, sync::Arc};

use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion,
    DLTensor,
};

use super::{Borrowed, Tensor, borrowed::check_contiguous};
use crate::{
    DataType, Device,
    error::{Result, bail, error},
};

/// DLPack 1.0 has every feature that is used here, and every consumer of versioned tensors accepts it.
const VERSION: DLPackVersion = DLPackVersion { major: 1, minor: 0 };

const KINDS: [(DLDataTypeCode, char); 5] = [
    (DLDataTypeCode::BOOL, 'b'),
    (DLDataTypeCode::INT, 'i'),
    (DLDataTypeCode::UINT, 'u'),
    (DLDataTypeCode::FLOAT, 'f'),
    (DLDataTypeCode::COMPLEX, 'c'),
];

/// A managed tensor and what it points to. The managed tensor comes first, so its address is this struct's.
#[repr(C)]
struct Export<M> {
    managed: M,
    _keeps: (Tensor, Vec<i64>),
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: the consumer passes back, once, the pointer that `export` made from a box.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

/// Returns DLPack's type code and number for a device. Pinned memory is reported as the CPU's, which every consumer
/// accepts.
pub fn dlpack_device(device: Device) -> (u32, i32) {
    match device {
        Device::Cuda(ordinal) => (DLDeviceType::CUDA.0, ordinal as i32),
        _ => (DLDeviceType::CPU.0, 0),
    }
}

impl Tensor {
    /// Exports the tensor as a `DLManagedTensorVersioned`, without a copy. The consumer calls its deleter, on any
    /// thread. Dates and durations are exported as `int64`. Work that is queued on any CUDA stream may still use the
    /// memory after the deleter has run: see [`Self::record_stream`].
    ///
    /// The export is writable, and shares its memory with every clone of the tensor. A consumer that writes to it must
    /// not do so while a clone is read: while a slice from [`Self::as_bytes`] or [`Self::as_slice`] lives, or during
    /// [`Self::to_host`]. The same holds for a write through a NumPy view or the CUDA array interface.
    pub fn into_dlpack(self) -> NonNull<c_void> {
        self.export(|dl_tensor| DLManagedTensorVersioned {
            version: VERSION,
            manager_ctx: std::ptr::null_mut(),
            deleter: Some(delete),
            flags: dlpark::DlpackFlags::empty(),
            dl_tensor,
        })
    }

    /// Exports the tensor as the `DLManagedTensor` of DLPack before 1.0. Otherwise it is like [`Self::into_dlpack`].
    pub fn into_dlpack_legacy(self) -> NonNull<c_void> {
        self.export(|dl_tensor| DLManagedTensor { dl_tensor, manager_ctx: std::ptr::null_mut(), deleter: Some(delete) })
    }

    fn export<M>(self, manage: impl FnOnce(DLTensor) -> M) -> NonNull<c_void> {
        self.record_export();
        let rank = self.shape.len();
        // One vector holds the shape, and then the strides.
        let mut numbers: Vec<i64> = self.shape.iter().map(|&length| length as i64).chain(vec![1; rank]).collect();
        for axis in (1..rank).rev() {
            numbers[rank + axis - 1] = numbers[rank + axis].saturating_mul(numbers[axis].max(1));
        }
        let plain = if self.dtype.is_time() { DataType::Int64 } else { self.dtype };
        let kind = KINDS.iter().find(|(_, kind)| DataType::from_kind(*kind, plain.size()) == Some(plain));
        let (device_type, device_id) = dlpack_device(self.device());
        let managed = manage(DLTensor {
            data: if self.nbytes() == 0 { std::ptr::null_mut() } else { self.as_ptr().cast_mut().cast() },
            device: DLDevice { device_type: DLDeviceType(device_type), device_id },
            ndim: rank as i32,
            dtype: DLDataType {
                code: kind.map_or(DLDataTypeCode::BFLOAT, |row| row.0),
                bits: 8 * plain.size() as u8,
                lanes: 1,
            },
            shape: numbers.as_mut_ptr(),
            strides: numbers.as_mut_ptr().wrapping_add(rank),
            byte_offset: 0,
        });
        NonNull::from(Box::leak(Box::new(Export { managed, _keeps: (self, numbers) }))).cast()
    }
}

impl Borrowed {
    /// Wraps the memory that a DLPack tensor describes, which must be C-contiguous.
    ///
    /// # Safety
    ///
    /// `tensor` must be valid, and as for [`Self::new`].
    pub unsafe fn from_dlpack(tensor: &DLTensor, owner: Arc<dyn Send + Sync>) -> Result<Self> {
        let device = match tensor.device.device_type {
            DLDeviceType::CPU | DLDeviceType::CUDAHOST => Device::Cpu,
            DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => Device::Cuda(tensor.device.device_id as u32),
            other => {
                bail!(InvalidArgument, "the buffer is on DLPack device type {}, not on the CPU or a CUDA GPU", other.0)
            }
        };
        let DLDataType { code, bits, lanes } = tensor.dtype;
        let dtype = match KINDS.iter().find(|row| row.0 == code) {
            _ if lanes != 1 || bits % 8 != 0 => None,
            Some(&(_, kind)) => DataType::from_kind(kind, usize::from(bits / 8)),
            None => (code == DLDataTypeCode::BFLOAT && bits == 16).then_some(DataType::BFloat16),
        };
        let dtype = dtype.ok_or_else(|| {
            error!(InvalidArgument, "the buffer's type (DLPack code {}, {bits} bits) is unknown", code.0)
        })?;
        let numbers = |start: *mut i64| match start.is_null() {
            true => &[],
            // SAFETY: in a valid tensor, `shape` and `strides` are null or point to `ndim` numbers.
            false => unsafe { std::slice::from_raw_parts(start, tensor.ndim as usize) },
        };
        let shape: Vec<u64> = numbers(tensor.shape).iter().map(|&length| length as u64).collect();
        let len = Tensor::bytes_of(&shape, dtype)?;
        check_contiguous(&shape, numbers(tensor.strides), 1)?;
        let start = tensor.data.cast::<u8>().wrapping_add(tensor.byte_offset as usize);
        // SAFETY: a contiguous tensor spans `len` bytes, and the caller promises the rest.
        Ok(unsafe { Self::new(start, len, device, Some((shape, dtype)), owner) })
    }
}
