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

/// A call of cuFile costs about a millisecond, which is worth some megabytes.
pub const FUSING: CoalesceLimits = CoalesceLimits { gap: 256 << 10, longest: 16 << 20 };

/// With `io="auto"`, shorter reads go through pinned memory.
const LEAST_AUTO_BYTES: u64 = 1 << 20;

/// cuFile, as one request may use it.
#[derive(Clone, Copy)]
pub struct Direct {
    context: &'static Context,
    pub cufile: &'static CuFile,
    /// Whether the caller asked for it by name, so that its failure is an error.
    pub required: bool,
}

impl Direct {
    /// `None` where pinned memory is the better way, or the one that was asked for.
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

    /// The object as a cuFile handle, if it is a file and reads of about `read_bytes` are better made that way.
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
            // A descriptor of its own, since O_DIRECT would change the other one's reads too.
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
