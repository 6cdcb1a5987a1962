//! The device's end of a transfer: cuFile where it serves, and otherwise copies from and to pinned buffers.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{FileRange, RawFile, Storage, Tuning, batches::Batch, call, file::check_complete};
use crate::{
    Device, ErrorKind, Io,
    cuda::{Context, CuFile, CuFileHandle, CuFileProperties, GuardedStream, Registration},
    error::{Error, Result, bail, error},
    gpu::default_ordinal,
    io::{Direction, page_cache},
    memory::{CudaBuffer, Region, Side},
    runtime::{PerProcess, blocking, lock, named_wait},
    tensor::Borrowed,
};

/// What to do when cuFile is insisted on and cannot be had.
const ADVICE: &str = "set the compatibility mode to AUTO, or see `zarrdirect doctor`";

/// The allocations that callers have registered, by their first address.
static REGISTERED: PerProcess<Mutex<BTreeMap<u64, Weak<RegisteredMemory>>>> = PerProcess::new();

pub(super) struct OnDevice {
    context: &'static Context,
    cufile: Option<ByCuFile>,
}

struct ByCuFile {
    handle: Arc<CuFileHandle>,
    registered: Option<Arc<RegisteredMemory>>,
    least_bytes: usize,
    required: bool,
    /// Set once cuFile has refused this file, after which pinned memory serves.
    refused: AtomicBool,
}

/// cuFile, if `io` insists on it, or allows it and its direct path is proven. It blocks.
fn choose(context: &'static Context, io: Io) -> Result<Option<&'static CuFile>> {
    match io {
        Io::CuFile => CuFile::get(context).map(Some).map_err(advise),
        Io::Auto if CuFile::is_likely_direct() => {
            Ok(CuFile::get(context).ok().filter(|cufile| cufile.check_direct().is_ok()))
        }
        _ => Ok(None),
    }
}

fn advise(cause: Error) -> Error {
    error!(Device, "{cause}; {ADVICE}")
}

/// The file as cuFile knows it, if it is to be used. It blocks.
fn handle(context: &'static Context, file: &RawFile) -> Result<Option<Arc<CuFileHandle>>> {
    let Some(cufile) = choose(context, file.io)? else { return Ok(None) };
    let register = || cufile.register_file(context, file.reopen()?.0).map(Arc::new);
    match file.cufile.get().get_or_init(register).clone() {
        Err(cause) if file.io == Io::CuFile => Err(advise(cause)),
        handle => Ok(handle.ok()),
    }
}

impl OnDevice {
    /// Waits for the work that the owner of `memory` has queued on it. Host memory gives `None`.
    pub async fn prepare(
        storage: &Storage,
        direction: Direction,
        memory: Borrowed,
        spans: &[FileRange],
        tuning: &Tuning,
    ) -> Result<Option<Self>> {
        let Device::Cuda(ordinal) = memory.device else { return Ok(None) };
        let name = storage.name();
        let context = Context::get(ordinal)?;
        if let Some(event) = memory.free_after() {
            // cuFile is on no stream, so the host has to wait.
            let queue = GuardedStream::new(context, ())?;
            queue.stream().wait_for(event)?;
            named_wait(name, "", "the work that is queued on the buffer's stream", queue.finish()).await?;
        }
        let address = memory.region.as_ptr() as u64;
        let least_bytes = tuning.cufile_bytes;
        let (Storage::Local(file), Some(long)) = (storage, spans.iter().find(|span| span.len >= least_bytes)) else {
            return Ok(Some(Self { context, cufile: None }));
        };
        let file = file.clone();
        let bytes = long.offset..long.end();
        let required = file.io == Io::CuFile;
        let open = move || {
            // The page cache is faster than any drive.
            let cached = !required
                && direction == Direction::Read
                && page_cache::is_cached_blocking(&file.file, bytes) == Some(true);
            if cached { Ok(None) } else { handle(context, &file) }
        };
        let handle = named_wait(name, "", "cuFile to open it", blocking(open)).await.flatten();
        let cufile = handle.map_err(|error| error.at(name, ""))?.map(|handle| {
            let registered = RegisteredMemory::around(address);
            ByCuFile { handle, registered, least_bytes, required, refused: AtomicBool::new(false) }
        });
        Ok(Some(Self { context, cufile }))
    }

    /// Moves a batch by cuFile if that is the way for it, and says whether it did.
    pub async fn by_cufile(&self, name: &str, direction: Direction, batch: &Batch, memory: &Region) -> Result<bool> {
        let suits = |by: &&ByCuFile| memory.len() / batch.spans.len() >= by.least_bytes && !by.refused.load(Relaxed);
        let Some(by) = self.cufile.as_ref().filter(suits) else { return Ok(false) };
        let context = self.context;
        let handle = by.handle.clone();
        let registered = by.registered.clone();
        let (places, memory): (Vec<_>, _) = (batch.places().collect(), memory.clone());
        let transfer = move || {
            let address = memory.as_ptr() as u64;
            let base = registered.as_ref().map_or(address, |registered| registered.addresses.start);
            places.into_iter().try_for_each(|(span, place)| {
                let offset = (address - base) as usize + place.start;
                // SAFETY: `memory` keeps the range, which is this batch's alone, and its owner's work is done.
                let count = unsafe {
                    match direction {
                        Direction::Read => handle.read(context, base, offset, span.len, span.offset),
                        Direction::Write => handle.write(context, base, offset, span.len, span.offset),
                    }
                }?;
                check_complete(direction, span, span.offset + count as u64)
            })
        };
        match named_wait(name, "", "cuFile", blocking(transfer)).await? {
            // cuFile refuses by a code of its own or by an errno. A real fault of the file shows again without it.
            Err(error) if !by.required && (error.kind() == ErrorKind::Device || error.raw_os_error().is_some()) => {
                by.refused.store(true, Relaxed);
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    /// `len` bytes of pinned memory.
    pub async fn pinned(&self, name: &str, len: usize) -> Result<Region> {
        pinned(self.context, name, len).await
    }

    /// Copies `pinned` to `device` for a read, and back for a write.
    pub async fn copy(&self, name: &str, direction: Direction, pinned: Region, device: Region) -> Result<()> {
        let host = pinned.as_ptr().expose_provenance();
        let address = device.as_ptr() as u64;
        let len = device.len();
        let queue = GuardedStream::new(self.context, (pinned, device))?;
        // SAFETY: the queue keeps both regions, which are of one size and are this batch's alone.
        unsafe {
            match direction {
                Direction::Read => queue.stream().upload(address, host as *const u8, len),
                Direction::Write => queue.stream().download(host as *mut u8, address, len),
            }
        }?;
        named_wait(name, "", "a copy on the GPU", queue.finish()).await.map(drop)
    }
}

/// `len` bytes of pinned memory. Allocating it waits for no work on the device.
pub(super) async fn pinned(context: &'static Context, name: &str, len: usize) -> Result<Region> {
    let capacity = len.next_power_of_two();
    let allocate = move || CudaBuffer::new(context, Side::Pinned, capacity);
    let buffer = match CudaBuffer::reuse(context, Side::Pinned, capacity) {
        Some(buffer) => buffer,
        None => named_wait(name, "", "pinned memory", blocking(allocate)).await??,
    };
    // SAFETY: the region is the only way to the buffer.
    Ok(unsafe { Region::new(buffer.start(), len, Arc::new(buffer)) })
}

/// A caller's allocation, which cuFile reaches without a buffer of its own for as long as this lives.
pub struct RegisteredMemory {
    addresses: Range<u64>,
    _registration: Registration,
}

impl RegisteredMemory {
    /// The first address of the allocation that holds `memory`.
    pub fn base(memory: &Borrowed) -> Result<u64> {
        Ok(allocation(memory)?.1.start)
    }

    /// Registers the whole allocation that holds `memory`, if transfers under `io` use cuFile.
    pub fn new(memory: Borrowed, io: Io, timeout: Duration) -> Result<Option<Arc<Self>>> {
        let (context, addresses) = allocation(&memory)?;
        if let Some(known) = Self::around(addresses.start) {
            return Ok(Some(known));
        }
        call("cuFile", "it to register memory", timeout, move || {
            let Some(cufile) = choose(context, io)? else { return Ok(None) };
            // SAFETY: the region keeps its allocation.
            let registration = unsafe { cufile.register_range(context, addresses.clone(), Arc::new(memory.region)) }?;
            let registered = Arc::new(Self { addresses, _registration: registration });
            let mut all = lock(REGISTERED.get());
            all.retain(|_, other| other.strong_count() > 0);
            all.insert(registered.addresses.start, Arc::downgrade(&registered));
            Ok(Some(registered))
        })
    }

    fn around(address: u64) -> Option<Arc<Self>> {
        let nearest = lock(REGISTERED.get()).range(..=address).rev().find_map(|(_, registered)| registered.upgrade());
        nearest.filter(|registered| registered.addresses.contains(&address))
    }
}

fn allocation(memory: &Borrowed) -> Result<(&'static Context, Range<u64>)> {
    let Device::Cuda(ordinal) = memory.device else {
        bail!(Device, "only device memory can be registered with cuFile")
    };
    let context = Context::get(ordinal)?;
    Ok((context, context.allocation_around(memory.region.as_ptr() as u64)?))
}

/// Whether device memory is moved by cuFile under `io`. It starts CUDA only where there is a sign of the direct path.
pub fn prefers_cufile(io: Io, timeout: Duration) -> Result<bool> {
    if io != Io::Auto || !CuFile::is_likely_direct() {
        return Ok(io == Io::CuFile);
    }
    call("cuFile", "it to open", timeout, move || {
        Ok(default_context().and_then(|context| choose(context, io)).is_ok_and(|cufile| cufile.is_some()))
    })
}

pub(super) fn default_context() -> Result<&'static Context> {
    Context::get(default_ordinal().unwrap_or(0))
}

/// Opens cuFile, and tells what it says of itself.
pub fn cufile_properties(timeout: Duration) -> Result<CuFileProperties> {
    call("cuFile", "it to open", timeout, || {
        let context = default_context()?;
        CuFile::get(context)?.properties(context)
    })
}
