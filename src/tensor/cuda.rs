//! Tensors in device and pinned memory, and their hand-over between CUDA streams.

use std::{
    sync::{
        Arc,
        atomic::{Ordering::SeqCst, fence},
    },
    thread,
    time::{Duration, Instant},
};

use super::{Borrowed, Memory, Tensor, borrowed::check_contiguous};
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
        self.check_reachable()?;
        let Some(context) = self.context()? else { return Ok(self.clone()) };
        let mut buffer = Buffer::new(self.nbytes())?;
        // SAFETY: the clone keeps the memory, and no read writes to a tensor once it is handed out. A consumer of an
        // export must not write during the copy, as `into_dlpack` says.
        unsafe { memory::download(context, &mut buffer, self.as_ptr() as u64, self.clone(), timeout) }?;
        Ok(Self { shape: self.shape.clone(), dtype: self.dtype, memory: Arc::new(Memory::Host(buffer)) })
    }

    /// A copy on the same GPU, or else in ordinary host memory.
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

    /// Fills a tensor on a GPU that has not been handed out, or that its owner has lent. It blocks.
    pub(crate) fn upload(&self, bytes: &[u8], timeout: Duration) -> Result<()> {
        let (Some(context), true) = (self.context()?, bytes.len() == self.nbytes()) else {
            bail!(Internal, "{} bytes cannot be uploaded to {self:?}", bytes.len());
        };
        let owner = (self.clone(), self.begin_writes()?);
        // SAFETY: the clone keeps the memory, which has this size, and its owner's work comes first.
        unsafe { memory::upload(context, self.as_ptr() as u64, bytes, owner, self.free_after(), timeout) }
    }

    /// Fails in a forked child, to which the driver passes on neither device nor pinned memory.
    pub(super) fn check_reachable(&self) -> Result<()> {
        if let Memory::Cuda(buffer) = &*self.memory { buffer.context().check_usable() } else { Ok(()) }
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
        if let Memory::Borrowed(borrowed) = &*self.memory { borrowed.free_after() } else { None }
    }

    /// Something to keep until the writes that are about to be queued are done.
    pub(crate) fn begin_writes(&self) -> Result<Option<Arc<()>>> {
        let Memory::Borrowed(Borrowed { turns, .. }) = &*self.memory else { return Ok(None) };
        let writer = turns.writers.clone();
        // Either this sees that the memory is returned, or `end_writes` sees the writer.
        fence(SeqCst);
        if turns.returned.load(SeqCst) {
            bail!(Interrupted, "the read was cancelled");
        }
        Ok(Some(writer))
    }

    /// Gives lent memory back to its owner: no more writes are queued, and those that are get `patience` to end.
    pub(crate) fn end_writes(&self, patience: Duration) {
        let Memory::Borrowed(Borrowed { turns, .. }) = &*self.memory else { return };
        turns.returned.store(true, SeqCst);
        fence(SeqCst);
        let began = Instant::now();
        while Arc::strong_count(&turns.writers) > 1 && began.elapsed() < patience && interrupted().is_ok() {
            thread::sleep(Duration::from_micros(100));
        }
    }

    /// Says that work on this CUDA stream uses the tensor. Once the tensor and its DLPack exports are dropped, its
    /// memory is not reused until the work that the stream then holds is done. Naming every such stream before the
    /// export spares the cost of [`Self::record_unknown_stream`], which an export otherwise implies.
    ///
    /// `stream` is a `CUstream`, or 1 for the legacy default stream, or 2 for a thread's default stream. For a tensor
    /// in ordinary host memory this does nothing. While many dropped tensors still wait for their streams, it waits
    /// too, for two seconds at most.
    ///
    /// # Safety
    ///
    /// The stream must outlive the tensor and its exports.
    pub unsafe fn record_stream(&self, stream: usize) {
        // SAFETY: the caller vouches for the stream.
        self.used_by(Usage::Stream(unsafe { ForeignStream::new(stream) }));
    }

    /// As [`Self::record_stream`], for every stream of the device, or of all devices for pinned memory. A later
    /// export on a thread of yours then records an event behind all their work, or before CUDA 12.5 waits for it. Either
    /// breaks a CUDA graph that another thread is capturing.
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
        if matches!(&*self.memory, Memory::Cuda(buffer) if !buffer.has_usage()) {
            self.record_unknown_stream();
        }
    }

    fn used_by(&self, usage: Usage) {
        if let Memory::Cuda(buffer) = &*self.memory {
            buffer.used_by(usage);
        }
    }
}

impl Borrowed {
    /// The memory of a CUDA array interface, to be written after the work that `stream` holds now. `strides` are in
    /// bytes, or empty.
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

    /// Makes a read wait for the work that `stream` holds now, in place of any other. Host memory waits for none.
    ///
    /// # Safety
    ///
    /// `stream` is 0, 1, 2 or a live `CUstream`.
    pub unsafe fn after_stream(mut self, stream: Option<usize>) -> Result<Self> {
        if let (Device::Cuda(ordinal), Some(stream)) = (self.device, stream) {
            let event = Event::new(Context::get(ordinal)?)?;
            // SAFETY: the caller vouches for the stream.
            event.record_foreign(unsafe { ForeignStream::new(stream) })?;
            self.turns.free_after = Some(event);
        }
        Ok(self)
    }

    /// The memory on a GPU that `lend` gives. It is called with that device current and with a stream of ours, which
    /// it must make wait for the owner's work, as DLPack's producers do. The read writes after that.
    pub fn on_stream<E>(ordinal: u32, lend: impl FnOnce(usize) -> Result<Self, E>) -> Result<Result<Self, E>> {
        let context = Context::get(ordinal)?;
        let queue = GuardedStream::new(context, ())?;
        let mut lent = context.make_current(|| lend(queue.stream().handle()))?;
        if let Ok(borrowed) = &mut lent {
            borrowed.turns.free_after = Some(queue.stream().mark()?);
        }
        Ok(lent)
    }
}
