//! The transport that reads from storage straight into device memory, through cuFile.

use std::{fs::File, os::fd::AsRawFd, sync::Arc};

use crate::{
    Io,
    cuda::{Context, CuFile, CuFileHandle},
    error::{Result, error},
    io::{Opened, page_cache, sys},
    plan::pieces::CoalesceLimits,
    runtime::blocking,
};

/// A call of cuFile costs about a millisecond, which is as long as reading some megabytes takes.
pub const COALESCING: CoalesceLimits = CoalesceLimits { gap: 256 << 10, longest: 16 << 20 };

/// With `io="auto"`, shorter reads go through pinned memory.
const LEAST_AUTO_BYTES: u64 = 1 << 20;

/// The use of cuFile by one request.
#[derive(Clone, Copy)]
pub struct CuFileTransport {
    context: &'static Context,
    pub cufile: &'static CuFile,
    /// Whether the caller asked for cuFile by name, so that its failure is an error.
    pub required: bool,
}

impl CuFileTransport {
    /// Starts cuFile if `io` asks for it, or leaves the choice open and GPUDirect Storage is `likely` to work. It
    /// returns `None` if the request should use pinned memory.
    pub async fn choose(context: &'static Context, io: Io, likely: bool) -> Result<Option<Self>> {
        let required = io == Io::CuFile;
        if !(required || io == Io::Auto && likely) {
            return Ok(None);
        }
        match blocking(move || CuFile::get(context)).await? {
            Ok(cufile) => Ok((required || cufile.check_direct().is_ok()).then_some(Self { context, cufile, required })),
            Err(cause) if required => Err(error!(Device, "{cause}; use io=\"auto\", or see `zarrdirect doctor`")),
            Err(_) => Ok(None),
        }
    }

    /// Registers the object with cuFile, if it is a file and reads of about `read_bytes` are faster that way.
    pub async fn open(self, object: &Opened, read_bytes: u64) -> Result<Option<Arc<CuFileHandle>>> {
        let Some(file) = object.file().filter(|_| self.required || read_bytes >= LEAST_AUTO_BYTES).cloned() else {
            return Ok(None);
        };
        let len = object.len();
        let register = move || {
            // The page cache is faster than any drive.
            if !self.required && page_cache::is_cached_blocking(&file, 0..len) == Some(true) {
                return Ok(None);
            }
            // cuFile gets a descriptor of its own, since O_DIRECT would affect the object's other reads too.
            let own = File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
            sys::set_direct(&own, true);
            self.cufile.register_file(self.context, own).map(|handle| Some(Arc::new(handle)))
        };
        match object.named_wait("cuFile to open it", blocking(register)).await? {
            Err(cause) if self.required => Err(object.with_location(error!(Device, "{cause}; use io=\"auto\""))),
            handle => Ok(handle.unwrap_or(None)),
        }
    }
}
