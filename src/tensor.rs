//! Tensors, which hold the results of reads in host or GPU memory, and their exchange with other libraries.

mod borrowed;
mod cuda;
mod dlpack;

use std::{fmt, sync::Arc};

pub use borrowed::Borrowed;
pub use dlpack::dlpack_device;

use crate::{
    DataType, Device,
    error::{Result, bail, error},
    memory::{Buffer, CudaBuffer, Region, Side},
};

/// A dense array in host or GPU memory, which is what a read returns.
///
/// The elements are in C order and in this machine's byte order. Clones share the memory. Use [`Self::as_slice`] to see
/// the elements on the host, and [`Self::into_dlpack`] to hand them to another library without a copy.
#[derive(Clone)]
pub struct Tensor {
    shape: Vec<u64>,
    dtype: DataType,
    memory: Arc<TensorMemory>,
}

enum TensorMemory {
    Host(Buffer),
    /// Device or pinned memory.
    Cuda(CudaBuffer),
    /// Memory that the caller has lent to a read.
    Borrowed(Borrowed),
}

impl Tensor {
    /// Allocates a tensor in host memory, with unspecified values.
    pub(crate) fn on_host(shape: Vec<u64>, dtype: DataType) -> Result<Self> {
        let memory = Arc::new(TensorMemory::Host(Buffer::new(Self::bytes_of(&shape, dtype)?)?));
        Ok(Self { shape, dtype, memory })
    }

    /// Makes a tensor of the first bytes of `buffer`, which must be large enough.
    pub(crate) fn within(mut buffer: Buffer, shape: Vec<u64>, dtype: DataType) -> Result<Self> {
        let bytes = Self::bytes_of(&shape, dtype)?;
        assert!(bytes <= buffer.size());
        buffer.truncate(bytes);
        Ok(Self { shape, dtype, memory: Arc::new(TensorMemory::Host(buffer)) })
    }

    /// Copies `bytes` into a new tensor in host memory.
    pub(crate) fn from_bytes(bytes: &[u8], shape: Vec<u64>, dtype: DataType) -> Result<Self> {
        if bytes.len() != Self::bytes_of(&shape, dtype)? {
            bail!(InvalidArgument, "{} bytes are no {dtype} tensor of shape {shape:?}", bytes.len());
        }
        Ok(Self { shape, dtype, memory: Arc::new(TensorMemory::Host(Buffer::from_slice(bytes)?)) })
    }

    /// Returns the size in bytes of a tensor of this shape and type, or an error if that overflows.
    pub(crate) fn bytes_of(shape: &[u64], dtype: DataType) -> Result<usize> {
        let bytes =
            shape.iter().try_fold(dtype.size() as isize, |bytes, &length| bytes.checked_mul(length.try_into().ok()?));
        let bytes = if shape.contains(&0) { Some(0) } else { bytes };
        bytes
            .map(isize::cast_unsigned)
            .ok_or_else(|| error!(OutOfMemory, "no memory holds a {dtype} tensor of shape {shape:?}"))
    }

    /// Wraps a caller's memory as a tensor. It fails unless the memory has this shape and type.
    pub(crate) fn borrow(memory: Borrowed, shape: Vec<u64>, dtype: DataType) -> Result<Self> {
        memory.check(&shape, dtype)?;
        Ok(Self { shape, dtype, memory: Arc::new(TensorMemory::Borrowed(memory)) })
    }

    /// The length of each dimension.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DataType {
        self.dtype
    }

    /// The device that holds the elements. It is never [`Device::Auto`] or [`Device::CurrentCuda`].
    pub fn device(&self) -> Device {
        match &*self.memory {
            TensorMemory::Host(_) => Device::Cpu,
            TensorMemory::Cuda(buffer) if buffer.side() == Side::Pinned => Device::Pinned,
            TensorMemory::Cuda(buffer) => Device::Cuda(buffer.context().ordinal()),
            TensorMemory::Borrowed(borrowed) => borrowed.device,
        }
    }

    /// The size of all the elements, in bytes.
    pub fn nbytes(&self) -> usize {
        match &*self.memory {
            TensorMemory::Host(buffer) => buffer.size(),
            TensorMemory::Cuda(buffer) => buffer.len(),
            TensorMemory::Borrowed(borrowed) => borrowed.region.len(),
        }
    }

    /// The address of the first element, on [`Self::device`].
    pub fn as_ptr(&self) -> *const u8 {
        match &*self.memory {
            TensorMemory::Host(buffer) => buffer.start(),
            TensorMemory::Cuda(buffer) => buffer.start(),
            TensorMemory::Borrowed(borrowed) => borrowed.region.as_ptr(),
        }
    }

    /// The bytes of the elements. It fails for a tensor on a GPU, which needs [`Self::to_host`] first.
    pub fn as_bytes(&self) -> Result<&[u8]> {
        if let Device::Cuda(_) = self.device() {
            bail!(InvalidArgument, "the tensor is on {}, not in host memory", self.device());
        }
        self.check_reachable()?;
        // SAFETY: the memory lives as long as `self`, and no read writes to a tensor once it is handed out. A consumer
        // of an export must not write while the slice lives, as `into_dlpack` says.
        Ok(if self.nbytes() == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.as_ptr(), self.nbytes()) } })
    }

    /// The elements as a slice. Dates and durations are `i64`, and a complex number is two floats. It fails if `T` is
    /// not the tensor's type, or if the tensor is on a GPU.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        if T::DTYPE != self.dtype.component() {
            bail!(InvalidArgument, "the tensor holds {}, not {}", self.dtype, T::DTYPE);
        }
        match self.as_bytes()? {
            [] => Ok(&[]),
            bytes => bytemuck::try_cast_slice(bytes)
                .map_err(|_| error!(InvalidArgument, "the tensor's memory is not aligned")),
        }
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        matches!(*self.memory, TensorMemory::Borrowed(_))
    }

    /// The memory of a host tensor, for an executor to fill.
    ///
    /// # Safety
    ///
    /// Nothing may read a part of the tensor while that part is written.
    pub(crate) unsafe fn region(&self) -> Region {
        // SAFETY: the pointer allows writes, `memory` keeps it valid, and the caller keeps readers away.
        unsafe { Region::new(self.as_ptr().cast_mut(), self.nbytes(), self.memory.clone()) }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor(shape={:?}, dtype={}, device={})", self.shape, self.dtype, self.device())
    }
}

/// A Rust number type that [`Tensor::as_slice`] can return. This trait is sealed.
pub trait Element: sealed::Number {}

mod sealed {
    pub trait Number: bytemuck::Pod {
        const DTYPE: crate::DataType;
    }
}

macro_rules! elements {
    ($($number:ty: $dtype:ident),+) => {$(
        impl sealed::Number for $number {
            const DTYPE: DataType = DataType::$dtype;
        }
        impl Element for $number {}
    )+};
}

elements!(i8: Int8, i16: Int16, i32: Int32, i64: Int64, u8: UInt8, u16: UInt16, u32: UInt32, u64: UInt64);
elements!(half::f16: Float16, half::bf16: BFloat16, f32: Float32, f64: Float64);
