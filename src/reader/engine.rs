//! The engine, which holds what all the handles from one `open` share, and starts their requests as jobs.

use std::{
    collections::HashSet,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use crate::{
    DataType, Decode, Device, Io, Join, Missing, Tensor, cuda,
    error::{Error, Result, bail},
    fetch::{ReadContext, Request},
    gpu,
    io::{
        backend::Backend,
        remote::{DiskCache, Remote, StorageOptions},
    },
    limits,
    memory::Side,
    pipeline,
    runtime::{JobHandle, PerProcess, is_background, launcher, lock, machine},
};

/// The default memory budget is one part in this many of a rank's memory, within these bounds.
const MEMORY_SHARE: u64 = 8;
const MEMORY_BOUNDS: (u64, u64) = (64 << 20, 4 << 30);

/// A caller works on its own read only if no chunk is larger than this, so that it notices an interrupt promptly.
const QUICK_CHUNK_BYTES: usize = 32 << 20;

/// The options of `open` that hold for every read.
#[derive(Debug, Clone)]
pub struct Settings {
    pub device: Device,
    pub decode: Decode,
    pub io: Io,
    pub decode_cf: bool,
    pub missing: Missing,
    pub join: Join,
    pub threads: Option<usize>,
    pub memory: Option<u64>,
    pub cache: u64,
    pub disk_cache: Option<PathBuf>,
    pub disk_cache_size: Option<u64>,
    pub timeout: Duration,
    pub storage: StorageOptions,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            device: Device::default(),
            decode: Decode::default(),
            io: Io::default(),
            decode_cf: false,
            missing: Missing::default(),
            join: Join::default(),
            threads: None,
            memory: None,
            cache: 0,
            disk_cache: None,
            disk_cache_size: None,
            timeout: Duration::from_secs(60),
            storage: StorageOptions::default(),
        }
    }
}

impl Settings {
    /// The settings for reading a coordinate's decoded values to the host.
    pub fn for_coordinates(&self) -> Self {
        let io = if self.io == Io::CuFile { Io::Auto } else { self.io };
        Self { device: Device::Cpu, io, decode_cf: true, missing: Missing::Fill, ..self.clone() }
    }
}

/// The settings, the caches and the connections that all the handles from one `open` share.
pub struct Engine {
    pub settings: Settings,
    /// The bytes of memory that the machine has.
    pub machine_memory: u64,
    context: PerProcess<Arc<ReadContext>>,
    remote: PerProcess<Arc<Remote>>,
    agreed: PerProcess<Mutex<HashSet<u64>>>,
}

impl Engine {
    pub fn new(mut settings: Settings) -> Result<Arc<Self>> {
        static MACHINE_MEMORY: PerProcess<u64> = PerProcess::new();
        if let Some(threads) = settings.threads.filter(|threads| !(1..=limits::THREADS).contains(threads)) {
            bail!(InvalidArgument, "threads must be from 1 to {}, not {threads}", limits::THREADS);
        }
        if settings.memory == Some(0) || settings.timeout.is_zero() {
            bail!(
                InvalidArgument,
                "{} must be more than 0",
                if settings.timeout.is_zero() { "timeout" } else { "memory" }
            );
        }
        settings.disk_cache = DiskCache::checked_folder(settings.disk_cache, settings.disk_cache_size)?;
        if matches!(settings.io, Io::Uring | Io::TokioUring) {
            Backend::choose(settings.io)?;
        }
        Ok(Arc::new(Self {
            settings,
            machine_memory: *MACHINE_MEMORY.get_or(machine::memory),
            context: PerProcess::new(),
            remote: PerProcess::new(),
            agreed: PerProcess::new(),
        }))
    }

    /// The limits and caches of this process's reads. A forked child gets new ones.
    pub fn context(&self) -> &Arc<ReadContext> {
        self.context.get_or(|| {
            let share = || self.machine_memory / MEMORY_SHARE / launcher::local_ranks(None) as u64;
            let memory = self.settings.memory.unwrap_or_else(|| share().clamp(MEMORY_BOUNDS.0, MEMORY_BOUNDS.1));
            Arc::new(ReadContext::new(self.settings.threads, memory, self.settings.cache))
        })
    }

    /// The client for remote stores, which all of the handle's sources share.
    pub fn remote(&self) -> &Arc<Remote> {
        let Settings { storage, timeout, disk_cache, disk_cache_size, .. } = &self.settings;
        self.remote.get_or(|| {
            let disk_cache = disk_cache.clone().map(|folder| DiskCache::new(folder, *disk_cache_size));
            Arc::new(
                Remote::new(storage.clone(), *timeout).memory(self.context().budget.bytes()).disk_cache(disk_cache),
            )
        })
    }

    /// The digests of the coordinates that have been found to agree between stores.
    pub fn agreed(&self) -> MutexGuard<'_, HashSet<u64>> {
        lock(self.agreed.get())
    }

    /// Resolves `asked`, or else the handle's own choice, to a concrete device. It starts a GPU that has not been used
    /// yet.
    pub fn device(&self, asked: Option<Device>) -> Result<Device> {
        match asked.unwrap_or(self.settings.device) {
            Device::Auto => self.device(Some(gpu::default_ordinal().map_or(Device::Cpu, Device::Cuda))),
            Device::CurrentCuda => self.device(Some(Device::Cuda(gpu::current_ordinal()?))),
            Device::Cpu => Ok(Device::Cpu),
            Device::Pinned => pinning_context().map(|_| Device::Pinned),
            Device::Cuda(ordinal) => {
                let unavailable = |error: Error| error.within(format_args!("cuda:{ordinal} is not available"));
                cuda::Context::get(ordinal).map_err(unavailable)?;
                // Starting waits for the whole device, which is safest on the caller's thread.
                if !is_background() {
                    pipeline::start_gpu(ordinal, self.settings.timeout).map_err(unavailable)?;
                }
                Ok(Device::Cuda(ordinal))
            }
        }
    }

    /// Allocates a tensor on a device. Its values are unspecified.
    pub fn allocate(&self, device: Device, shape: Vec<u64>, dtype: DataType) -> Result<Tensor> {
        match device {
            Device::Auto | Device::CurrentCuda => self.allocate(self.device(Some(device))?, shape, dtype),
            Device::Cpu => Tensor::on_host(shape, dtype),
            Device::Pinned => Tensor::on_cuda(pinning_context()?, Side::Pinned, shape, dtype),
            Device::Cuda(ordinal) => Tensor::on_cuda(cuda::Context::get(ordinal)?, Side::Device, shape, dtype),
        }
    }

    /// Gives the future that runs a request through the [`pipeline`]. It must be awaited within a job.
    ///
    /// # Safety
    ///
    /// The request must be [exclusive](Request#exclusive-writes).
    pub unsafe fn execute(&self, request: Request) -> impl Future<Output = Result<()>> + Send + use<> {
        let Settings { decode, io, timeout, .. } = self.settings;
        // SAFETY: the caller promises that the request is exclusive.
        unsafe { pipeline::run(self.context().clone(), request, gpu::GpuOptions { decode, io, timeout }) }
    }

    /// Starts a request, whose job gives its outputs. A caller that is `waiting` for them may work on the job too.
    ///
    /// # Safety
    ///
    /// The request must be [exclusive](Request#exclusive-writes).
    pub unsafe fn start(&self, request: Request, waiting: bool) -> JobHandle<Vec<Tensor>> {
        let outputs = request.outputs.clone();
        let quota = &self.context().quota;
        let timeout = self.settings.timeout;
        let mut layouts = request.sources.iter().map(|source| &source.layout);
        let quick = request.gpu().is_none()
            && layouts.all(|layout| layout.codec.fast().is_some() && layout.chunk_bytes <= QUICK_CHUNK_BYTES);
        let borrows = outputs.iter().any(Tensor::is_borrowed);
        // SAFETY: the caller promises that the request is exclusive.
        let execution = unsafe { self.execute(request) };
        let work = async move { execution.await.map(|()| outputs) };
        let start = if waiting && quick { JobHandle::start_here } else { JobHandle::start };
        start(quota, timeout, work).borrowing(borrows)
    }

    /// Runs `work` as a job under the handle's timeout, and waits for it. The work may only read metadata.
    pub fn wait<T: Send + 'static>(&self, work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        JobHandle::start_here(&self.context().quota, self.settings.timeout, work).wait()
    }
}

/// The context in which to allocate pinned memory. That memory serves every device, so a context that exists already is
/// preferred.
fn pinning_context() -> Result<&'static cuda::Context> {
    let driver = cuda::Driver::get().map_err(|error| error.within("pinned memory is not available"))?;
    driver.contexts().next().map_or_else(|| driver.context(gpu::default_ordinal().unwrap_or(0)), Ok)
}
