//! Tensors in device and pinned memory, and their hand-over between CUDA streams.

use std::{
    sync::{
        Arc,
        atomic::{Ordering::SeqCst, fence},
    },
    thread,
    time::{Duration, Instant},
};

use super::{Borrowed, Tensor, TensorMemory, borrowed::check_contiguous};
use crate::{
    DataType, Device,
    cuda::{Allocation, Context, Driver, Event, ForeignStream, GuardedStream},
    error::{Result, bail},
    memory::{self, Buffer, CudaBuffer, Side, Usage},
    runtime::interrupted,
};

/// How long [`Tensor::to_host`] waits for each part of its copy.
const COPY_TIMEOUT: Duration = Duration::from_secs(60);

impl Tensor {
    /// Allocates a tensor in device or pinned memory, with unspecified values.
    pub(crate) fn on_cuda(context: &'static Context, side: Side, shape: Vec<u64>, dtype: DataType) -> Result<Self> {
        let buffer = CudaBuffer::new(context, side, Self::bytes_of(&shape, dtype)?)?;
        Ok(Self { shape, dtype, memory: Arc::new(TensorMemory::Cuda(buffer)) })
    }

    /// Returns the tensor in host memory. A tensor on a GPU is copied, which blocks. Any other is returned as a clone.
    pub fn to_host(&self) -> Result<Self> {
        self.download(COPY_TIMEOUT)
    }

    pub(crate) fn download(&self, timeout: Duration) -> Result<Self> {
        self.check_reachable()?;
        let Some(context) = self.context()? else { return Ok(self.clone()) };
        let mut buffer = Buffer::new(self.nbytes())?;
        // SAFETY: the clone keeps the memory, and no read writes to a tensor once it is handed out. A consumer of an
        // export must not write during the copy, as `into_dlpack` says.
        unsafe { memory::download(context, &mut buffer, self.as_ptr() as u64, self.clone(), timeout) }?;
        Ok(Self { shape: self.shape.clone(), dtype: self.dtype, memory: Arc::new(TensorMemory::Host(buffer)) })
    }

    /// Copies the tensor: on the same GPU if it is on one, and otherwise into ordinary host memory.
    pub(crate) fn copied(&self) -> Result<Self> {
        let Some(context) = self.context()? else {
            return Self::from_bytes(self.as_bytes()?, self.shape.clone(), self.dtype);
        };
        let copy = Self::on_cuda(context, Side::Device, self.shape.clone(), self.dtype)?;
        let queue = GuardedStream::new(context, [self.clone(), copy.clone()])?;
        // SAFETY: the queue keeps both tensors, which are of one size, and the copy is new.
        unsafe { queue.stream().copy(copy.as_ptr() as u64, self.as_ptr() as u64, self.nbytes()) }?;
        queue.wait(COPY_TIMEOUT).map(|()| copy)
    }

    /// Uploads `bytes` into a tensor on a GPU, and blocks until that is done. The tensor must be new, or lent by its
    /// owner.
    pub(crate) fn upload(&self, bytes: &[u8], timeout: Duration) -> Result<()> {
        let (Some(context), true) = (self.context()?, bytes.len() == self.nbytes()) else {
            bail!(Internal, "{} bytes cannot be uploaded to {self:?}", bytes.len());
        };
        let owner = (self.clone(), self.begin_writes()?);
        // SAFETY: the clone keeps the memory, which has this size, and its owner's work comes first.
        unsafe { memory::upload(context, self.as_ptr() as u64, bytes, owner, self.free_after(), timeout) }
    }

    /// Fails in a forked child, which inherits neither device nor pinned memory.
    pub(super) fn check_reachable(&self) -> Result<()> {
        if let TensorMemory::Cuda(buffer) = &*self.memory { buffer.context().check_usable() } else { Ok(()) }
    }

    fn context(&self) -> Result<Option<&'static Context>> {
        match (&*self.memory, self.device()) {
            (TensorMemory::Cuda(buffer), Device::Cuda(_)) => Ok(Some(buffer.context())),
            (_, Device::Cuda(ordinal)) => Context::get(ordinal).map(Some),
            _ => Ok(None),
        }
    }

    /// The event that must complete before a read may write to this tensor.
    pub(crate) fn free_after(&self) -> Option<&Event> {
        if let TensorMemory::Borrowed(borrowed) = &*self.memory { borrowed.free_after() } else { None }
    }

    /// Announces writes to lent memory, and returns a token to hold until they are done. It fails if the memory has
    /// been returned.
    pub(crate) fn begin_writes(&self) -> Result<Option<Arc<()>>> {
        let TensorMemory::Borrowed(Borrowed { loan, .. }) = &*self.memory else { return Ok(None) };
        let writer = loan.writers.clone();
        // Either this sees that the memory is returned, or `end_writes` sees the writer.
        fence(SeqCst);
        if loan.returned.load(SeqCst) {
            bail!(Interrupted, "the read was cancelled");
        }
        Ok(Some(writer))
    }

    /// Returns lent memory to its owner. No more writes can be queued, and this waits up to `timeout` for those that
    /// are.
    pub(crate) fn end_writes(&self, timeout: Duration) {
        let TensorMemory::Borrowed(Borrowed { loan, .. }) = &*self.memory else { return };
        loan.returned.store(true, SeqCst);
        fence(SeqCst);
        let began = Instant::now();
        while Arc::strong_count(&loan.writers) > 1 && began.elapsed() < timeout && interrupted().is_ok() {
            thread::sleep(Duration::from_micros(100));
        }
    }

    /// Declares that work on this CUDA stream uses the tensor. Once the tensor and its DLPack exports are dropped, its
    /// memory is not reused until the work that the stream holds at that moment is done. If you name every such stream
    /// before the export, you avoid the cost of [`Self::record_unknown_stream`], which an export otherwise implies.
    ///
    /// `stream` is a `CUstream`, or 1 for the legacy default stream, or 2 for a thread's default stream. The call does
    /// nothing for a tensor in ordinary host memory. If many dropped tensors are still waiting for their streams, the
    /// call waits for them, for at most two seconds.
    ///
    /// # Safety
    ///
    /// The stream must outlive the tensor and its exports.
    pub unsafe fn record_stream(&self, stream: usize) {
        // SAFETY: the caller vouches for the stream.
        self.used_by(Usage::Stream(unsafe { ForeignStream::new(stream) }));
    }

    /// Declares that any stream of the device may use the tensor, or any stream of any device if the memory is pinned.
    /// See [`Self::record_stream`].
    ///
    /// A later export on one of your threads then records an event after all of those streams' work, or before CUDA
    /// 12.5 waits for that work. Both ways break a CUDA graph that another thread is capturing.
    pub fn record_unknown_stream(&self) {
        self.used_by(Usage::AnyStream);
    }

    /// As [`Self::record_stream`], for a consumer that calls [`Self::pass_fence`].
    #[doc(hidden)]
    pub fn record_fenced_use(&self) {
        self.used_by(Usage::Fenced);
    }

    /// See [`memory::pass_fence`].
    #[doc(hidden)]
    pub fn pass_fence(ordinal: u32, passed: u64) -> Result<u64> {
        Ok(memory::pass_fence(Context::get(ordinal)?, passed))
    }

    /// Makes an export safe on any stream, unless the caller has said which work uses the tensor.
    pub(super) fn record_export(&self) {
        if matches!(&*self.memory, TensorMemory::Cuda(buffer) if !buffer.has_usage()) {
            self.record_unknown_stream();
        }
    }

    fn used_by(&self, usage: Usage) {
        if let TensorMemory::Cuda(buffer) = &*self.memory {
            buffer.used_by(usage);
        }
    }
}

impl Borrowed {
    /// Wraps the memory that a CUDA array interface describes. A read writes to it after the work that `stream` holds
    /// now. `strides` are in bytes, or empty for C order.
    ///
    /// # Safety
    ///
    /// `stream` is 1, 2 or a live `CUstream`, and as for [`Self::new`].
    pub unsafe fn from_cuda_array(
        address: u64,
        shape: Vec<u64>,
        dtype: DataType,
        strides: &[i64],
        stream: Option<usize>,
        owner: Arc<dyn Send + Sync>,
    ) -> Result<Self> {
        let len = Tensor::bytes_of(&shape, dtype)?;
        check_contiguous(&shape, strides, dtype.size() as i64)?;
        let device = match Driver::get()?.allocation(address)? {
            _ if len == 0 => Device::Cpu,
            Allocation::Device(ordinal) => Device::Cuda(ordinal),
            _ => bail!(InvalidArgument, "the buffer's CUDA array interface names no device memory"),
        };
        // SAFETY: a contiguous array spans `len` bytes, and the caller promises the rest.
        unsafe { Self::new(address as *mut u8, len, device, Some((shape, dtype)), owner).after_stream(stream) }
    }

    /// Makes a read wait for the work that `stream` holds now, and no longer for an earlier stream. Host memory waits
    /// for no stream.
    ///
    /// # Safety
    ///
    /// `stream` is 0, 1, 2 or a live `CUstream`.
    pub unsafe fn after_stream(mut self, stream: Option<usize>) -> Result<Self> {
        if let (Device::Cuda(ordinal), Some(stream)) = (self.device, stream) {
            let event = Event::new(Context::get(ordinal)?)?;
            // SAFETY: the caller vouches for the stream.
            event.record_foreign(unsafe { ForeignStream::new(stream) })?;
            self.loan.free_after = Some(event);
        }
        Ok(self)
    }

    /// Borrows the GPU memory that `lend` returns. `lend` is called with that device current, and with a stream of
    /// ours. It must make that stream wait for the owner's work, as DLPack's producers do, and the read writes after
    /// that.
    pub fn on_stream<E>(ordinal: u32, lend: impl FnOnce(usize) -> Result<Self, E>) -> Result<Result<Self, E>> {
        let context = Context::get(ordinal)?;
        let queue = GuardedStream::new(context, ())?;
        let mut lent = context.make_current(|| lend(queue.stream().handle()))?;
        if let Ok(borrowed) = &mut lent {
            borrowed.loan.free_after = Some(queue.stream().mark()?);
        }
        Ok(lent)
    }
}
