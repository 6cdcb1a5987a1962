//! Loads PTX, and launches its kernels.

use std::{
    ffi::{CStr, CString, c_void},
    ptr,
};

use cudarc::driver::sys::{CUfunction, CUjit_option, CUmodule};
use smallvec::SmallVec;

use super::{Context, Stream, driver::call};
use crate::error::{Result, error};

/// PTX that the driver has compiled. It stays loaded: unloading would wait for the whole device.
pub struct Module {
    context: &'static Context,
    handle: CUmodule,
}

/// A kernel of a loaded module.
pub struct Function(CUfunction);

// SAFETY: the handle is never changed or freed.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

/// One argument of a launch. The driver copies as many bytes from it as the kernel's parameter has.
pub trait Argument {}

impl<T: Copy> Argument for T {}

impl Module {
    /// Compiles and loads `ptx`, which waits for all work on the device. The driver caches the result on disk.
    pub fn load(context: &'static Context, ptx: &str) -> Result<Self> {
        let ptx = CString::new(ptx).map_err(|_| error!(Internal, "the PTX holds a zero byte"))?;
        let _entered = context.enter()?;
        let mut handle = ptr::null_mut();
        let mut log = [0u8; 1024];
        let mut options = [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len())];
        // SAFETY: the context is current, the text ends in a zero, and each option has its value.
        let loaded = unsafe {
            call!(
                context.driver,
                cuModuleLoadDataEx(&mut handle, ptx.as_ptr().cast(), 2, options.as_mut_ptr(), values.as_mut_ptr())
            )
        };
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        loaded.map_err(|error| error.within(format!("the driver cannot load the kernels {log}").trim_end()))?;
        Ok(Self { context, handle })
    }

    pub fn function(&self, name: &CStr) -> Result<Function> {
        let _entered = self.context.enter()?;
        let mut handle = ptr::null_mut();
        // SAFETY: the module is loaded, and the call fills a handle.
        unsafe { call!(self.context.driver, cuModuleGetFunction(&mut handle, self.handle, name.as_ptr())) }?;
        Ok(Function(handle))
    }
}

impl Stream {
    /// Launches a kernel on this stream, with `blocks` blocks of `threads` threads.
    ///
    /// # Safety
    ///
    /// The function is of this stream's context, the arguments have its parameters' types, and all that it reads or
    /// writes stays allocated and otherwise unused until it is done.
    pub unsafe fn launch(
        &self,
        function: &Function,
        blocks: u32,
        threads: u32,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let _entered = self.context.enter()?;
        let mut pointers: SmallVec<[*mut c_void; 8]> =
            arguments.iter().map(|&argument| ptr::from_ref(argument).cast_mut().cast()).collect();
        let pointers = pointers.as_mut_ptr();
        let extra = ptr::null_mut();
        // SAFETY: the caller vouches for the function and its arguments, which the driver only reads.
        unsafe {
            call!(
                self.context.driver,
                cuLaunchKernel(function.0, blocks, 1, 1, threads, 1, 1, 0, self.handle, pointers, extra)
            )
        }
    }
}
