//! The device's end of a transfer. It uses cuFile where that is chosen, and otherwise copies through pinned buffers.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{FileRange, RawFile, Storage, Tuning, call_blocking, file::check_complete, portions::Portion};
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

/// The advice for a caller who requires cuFile where it is not available.
const ADVICE: &str = "set the compatibility mode to AUTO, or see `zarrdirect doctor`";

/// The allocations that callers have registered, keyed by their first address.
static REGISTERED: PerProcess<Mutex<BTreeMap<u64, Weak<RegisteredMemory>>>> = PerProcess::new();

pub(super) struct DeviceEnd {
    context: &'static Context,
    cufile: Option<CuFilePath>,
}

struct CuFilePath {
    handle: Arc<CuFileHandle>,
    registered: Option<Arc<RegisteredMemory>>,
    least_bytes: usize,
    required: bool,
    /// This is set once cuFile has refused the file. The rest of the transfer then goes through pinned memory.
    refused: AtomicBool,
}

/// Opens cuFile if `io` requires it, or if `io` allows it and its direct path is proven. This blocks.
fn choose_cufile(context: &'static Context, io: Io) -> Result<Option<&'static CuFile>> {
    match io {
        Io::CuFile => CuFile::get(context).map(Some).map_err(with_advice),
        Io::Auto if CuFile::is_likely_direct() => {
            Ok(CuFile::get(context).ok().filter(|cufile| cufile.check_direct().is_ok()))
        }
        _ => Ok(None),
    }
}

fn with_advice(cause: Error) -> Error {
    error!(Device, "{cause}; {ADVICE}")
}

/// Registers the file with cuFile once, if cuFile is to be used. This blocks.
fn register_file(context: &'static Context, file: &RawFile) -> Result<Option<Arc<CuFileHandle>>> {
    let Some(cufile) = choose_cufile(context, file.io)? else { return Ok(None) };
    let register = || cufile.register_file(context, file.reopen()?.0).map(Arc::new);
    match file.cufile.get().get_or_init(register).clone() {
        Err(cause) if file.io == Io::CuFile => Err(with_advice(cause)),
        handle => Ok(handle.ok()),
    }
}

impl DeviceEnd {
    /// Waits for the work that the owner of `memory` has queued on it, and chooses whether to use cuFile. It returns
    /// `None` for host memory.
    pub async fn prepare(
        storage: &Storage,
        direction: Direction,
        memory: Borrowed,
        ranges: &[FileRange],
        tuning: &Tuning,
    ) -> Result<Option<Self>> {
        let Device::Cuda(ordinal) = memory.device else { return Ok(None) };
        let name = storage.name();
        let context = Context::get(ordinal)?;
        if let Some(event) = memory.free_after() {
            // cuFile does not run on a stream, so the host has to wait.
            let queue = GuardedStream::new(context, ())?;
            queue.stream().wait_for(event)?;
            named_wait(name, "", "the work that is queued on the buffer's stream", queue.finish()).await?;
        }
        let address = memory.region.as_ptr() as u64;
        let least_bytes = tuning.cufile_bytes;
        let (Storage::Local(file), Some(long)) = (storage, ranges.iter().find(|range| range.len >= least_bytes)) else {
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
            if cached { Ok(None) } else { register_file(context, &file) }
        };
        let handle = named_wait(name, "", "cuFile to open it", blocking(open)).await.flatten();
        let cufile = handle.map_err(|error| error.at(name, ""))?.map(|handle| {
            let registered = RegisteredMemory::around(address);
            CuFilePath { handle, registered, least_bytes, required, refused: AtomicBool::new(false) }
        });
        Ok(Some(Self { context, cufile }))
    }

    /// Moves a portion by cuFile if its ranges are long enough and cuFile accepts it, and returns whether it did.
    pub async fn move_by_cufile(
        &self,
        name: &str,
        direction: Direction,
        portion: &Portion,
        memory: &Region,
    ) -> Result<bool> {
        let suits =
            |path: &&CuFilePath| memory.len() / portion.ranges.len() >= path.least_bytes && !path.refused.load(Relaxed);
        let Some(path) = self.cufile.as_ref().filter(suits) else { return Ok(false) };
        let context = self.context;
        let handle = path.handle.clone();
        let registered = path.registered.clone();
        let (places, memory): (Vec<_>, _) = (portion.places().collect(), memory.clone());
        let transfer = move || {
            let address = memory.as_ptr() as u64;
            let base = registered.as_ref().map_or(address, |registered| registered.addresses.start);
            places.into_iter().try_for_each(|(range, place)| {
                let offset = (address - base) as usize + place.start;
                // SAFETY: `memory` keeps the range, which is this portion's alone, and its owner's work is done.
                let count = unsafe {
                    match direction {
                        Direction::Read => handle.read(context, base, offset, range.len, range.offset),
                        Direction::Write => handle.write(context, base, offset, range.len, range.offset),
                    }
                }?;
                check_complete(direction, range, range.offset + count as u64)
            })
        };
        match named_wait(name, "", "cuFile", blocking(transfer)).await? {
            // cuFile refuses with a code of its own or with an errno. If the file is really at fault, the retry through
            // pinned memory reports that.
            Err(error) if !path.required && (error.kind() == ErrorKind::Device || error.raw_os_error().is_some()) => {
                path.refused.store(true, Relaxed);
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    /// Allocates `len` bytes of pinned memory.
    pub async fn pinned(&self, name: &str, len: usize) -> Result<Region> {
        pinned(self.context, name, len).await
    }

    /// Copies `pinned` to `device` for a read, and back for a write.
    pub async fn copy(&self, name: &str, direction: Direction, pinned: Region, device: Region) -> Result<()> {
        let host = pinned.as_ptr().expose_provenance();
        let address = device.as_ptr() as u64;
        let len = device.len();
        let queue = GuardedStream::new(self.context, (pinned, device))?;
        // SAFETY: the queue keeps both regions, which are of one size and are this portion's alone.
        unsafe {
            match direction {
                Direction::Read => queue.stream().upload(address, host as *const u8, len),
                Direction::Write => queue.stream().download(host as *mut u8, address, len),
            }
        }?;
        named_wait(name, "", "a copy on the GPU", queue.finish()).await.map(drop)
    }
}

/// Allocates `len` bytes of pinned memory, without waiting for any work on the device.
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

/// A caller's allocation that is registered with cuFile for as long as this lives. cuFile then reaches it without a
/// buffer of its own.
pub struct RegisteredMemory {
    addresses: Range<u64>,
    _registration: Registration,
}

impl RegisteredMemory {
    /// Returns the first address of the allocation that holds `memory`.
    pub fn base(memory: &Borrowed) -> Result<u64> {
        Ok(allocation(memory)?.1.start)
    }

    /// Registers the whole allocation that holds `memory`, if transfers under `io` use cuFile.
    pub fn new(memory: Borrowed, io: Io, timeout: Duration) -> Result<Option<Arc<Self>>> {
        let (context, addresses) = allocation(&memory)?;
        if let Some(known) = Self::around(addresses.start) {
            return Ok(Some(known));
        }
        call_blocking("cuFile", "it to register memory", timeout, move || {
            let Some(cufile) = choose_cufile(context, io)? else { return Ok(None) };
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

/// Returns whether device memory would be moved by cuFile under `io`. It starts CUDA only if the machine shows signs of
/// GPUDirect Storage.
pub fn prefers_cufile(io: Io, timeout: Duration) -> Result<bool> {
    if io != Io::Auto || !CuFile::is_likely_direct() {
        return Ok(io == Io::CuFile);
    }
    call_blocking("cuFile", "it to open", timeout, move || {
        Ok(default_context().and_then(|context| choose_cufile(context, io)).is_ok_and(|cufile| cufile.is_some()))
    })
}

pub(super) fn default_context() -> Result<&'static Context> {
    Context::get(default_ordinal().unwrap_or(0))
}

/// Opens cuFile, and returns its properties.
pub fn cufile_properties(timeout: Duration) -> Result<CuFileProperties> {
    call_blocking("cuFile", "it to open", timeout, || {
        let context = default_context()?;
        CuFile::get(context)?.properties(context)
    })
}
