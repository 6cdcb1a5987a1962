//! Tensors in device and pinned memory, and their hand-over between CUDA streams.

use std::{sync::Arc, time::Duration};

use super::{Borrowed, Memory, Tensor};
use crate::{
    DataType, Device,
    cuda::{Context, Event, ForeignStream},
    error::{Result, bail},
    memory::{self, Buffer, CudaBuffer, Side},
};

/// How long [`Tensor::to_host`] waits for each part of its copy.
const COPY_TIMEOUT: Duration = Duration::from_secs(60);

impl Tensor {
    /// A tensor in device or pinned memory, of unspecified values.
    pub(crate) fn on_cuda(context: &'static Context, side: Side, shape: Vec<u64>, dtype: DataType) -> Result<Self> {
        let buffer = CudaBuffer::new(context, side, Self::bytes_of(&shape, dtype)?)?;
        Ok(Self { shape, dtype, memory: Arc::new(Memory::Cuda(buffer)) })
    }

    /// The tensor in host memory: a copy if it is on a GPU, and otherwise itself.
    pub fn to_host(&self) -> Result<Self> {
        self.download(COPY_TIMEOUT)
    }

    pub(crate) fn download(&self, timeout: Duration) -> Result<Self> {
        let Some(context) = self.context()? else { return Ok(self.clone()) };
        let mut buffer = Buffer::new(self.nbytes())?;
        // SAFETY: the clone keeps the memory, and nothing writes to a tensor once it is handed out.
        unsafe { memory::download(context, &mut buffer, self.as_ptr() as u64, self.clone(), timeout) }?;
        Ok(Self { shape: self.shape.clone(), dtype: self.dtype, memory: Arc::new(Memory::Host(buffer)) })
    }

    /// Fills a tensor on a GPU that has not been handed out, or that its owner has lent. It blocks.
    pub(crate) fn upload(&self, bytes: &[u8], timeout: Duration) -> Result<()> {
        let (Some(context), true) = (self.context()?, bytes.len() == self.nbytes()) else {
            bail!(Internal, "{} bytes cannot be uploaded to {self:?}", bytes.len());
        };
        // SAFETY: the clone keeps the memory, which has this size, and its owner's work comes first.
        unsafe { memory::upload(context, self.as_ptr() as u64, bytes, self.clone(), self.free_after(), timeout) }
    }

    fn context(&self) -> Result<Option<&'static Context>> {
        match (&*self.memory, self.device()) {
            (Memory::Cuda(buffer), Device::Cuda(_)) => Ok(Some(buffer.context())),
            (_, Device::Cuda(ordinal)) => Context::get(ordinal).map(Some),
            _ => Ok(None),
        }
    }

    /// What must be done before a read may write to this tensor.
    pub(crate) fn free_after(&self) -> Option<&Event> {
        if let Memory::Borrowed(borrowed) = &*self.memory { borrowed.free_after.as_ref() } else { None }
    }

    /// Says that work on this CUDA stream uses the tensor. Once the tensor and its DLPack exports are dropped, its
    /// memory is not reused until the work that the stream then holds is done. All other work on it must be done
    /// before they are dropped.
    ///
    /// `stream` is a `CUstream`, or 1 for the legacy default stream, or 2 for a thread's default stream. For a tensor
    /// in ordinary host memory this does nothing.
    ///
    /// # Safety
    ///
    /// The stream must outlive the tensor and its exports.
    pub unsafe fn record_stream(&self, stream: usize) {
        // SAFETY: the caller vouches for the stream.
        self.used_on(Some(unsafe { ForeignStream::new(stream) }));
    }

    /// As [`Self::record_stream`], for a stream that is not known. The memory is then reused only after the whole
    /// device has been synchronised, which a later read does now and then.
    pub fn record_unknown_stream(&self) {
        self.used_on(None);
    }

    fn used_on(&self, stream: Option<ForeignStream>) {
        if let Memory::Cuda(buffer) = &*self.memory {
            buffer.used_on(stream);
        }
    }
}

impl Borrowed {
    /// Makes the read's writes wait for the work that `stream` holds now. Host memory needs no such thing.
    ///
    /// # Safety
    ///
    /// `stream` is 1, 2 or a live `CUstream`.
    pub unsafe fn after_stream(mut self, stream: usize) -> Result<Self> {
        if let Device::Cuda(ordinal) = self.device {
            let event = Event::new(Context::get(ordinal)?)?;
            // SAFETY: the caller vouches for the stream.
            event.record_foreign(unsafe { ForeignStream::new(stream) })?;
            self.free_after = Some(event);
        }
        Ok(self)
    }
}
