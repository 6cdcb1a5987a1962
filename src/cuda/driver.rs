//! Loads and starts the CUDA driver, and turns its codes into errors.
//!
//! The declarations come from cudarc, but its loader is not used. That loader panics on a missing symbol, prefers the
//! toolkit's link-time stub to the driver, and returns codes as an enum that lacks a newer driver's codes.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    fmt,
    path::Path,
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUdeviceptr, CUevent, CUfunction, CUmodule, CUresult, CUstream};

use super::{Context, library};
use crate::{
    error::{Error, ErrorKind, Result, bail, error},
    runtime::{PerProcess, generation, is_exiting},
};

/// The oldest driver that takes the shipped PTX.
const OLDEST: CudaVersion = CudaVersion(12_000);

pub(super) const NOT_READY: c_int = CUresult::CUDA_ERROR_NOT_READY as c_int;
const OUT_OF_MEMORY: c_int = CUresult::CUDA_ERROR_OUT_OF_MEMORY as c_int;
const NOT_INITIALIZED: c_int = CUresult::CUDA_ERROR_NOT_INITIALIZED as c_int;
const NO_DEVICE: c_int = CUresult::CUDA_ERROR_NO_DEVICE as c_int;

/// The errors of a kernel or of the hardware that leave a context unusable for the rest of the process.
const STICKY: [CUresult; 11] = [
    CUresult::CUDA_ERROR_ECC_UNCORRECTABLE,
    CUresult::CUDA_ERROR_NVLINK_UNCORRECTABLE,
    CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
    CUresult::CUDA_ERROR_LAUNCH_TIMEOUT,
    CUresult::CUDA_ERROR_ASSERT,
    CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR,
    CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION,
    CUresult::CUDA_ERROR_MISALIGNED_ADDRESS,
    CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE,
    CUresult::CUDA_ERROR_INVALID_PC,
    CUresult::CUDA_ERROR_LAUNCH_FAILED,
];

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case, clippy::type_complexity, reason = "the driver's own names and types")]
        pub(super) struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> c_int,)*
            /// This function is new in CUDA 12.5.
            pub cuCtxRecordEvent: Option<unsafe extern "C" fn(CUcontext, CUevent) -> c_int>,
        }

        // Each signature is checked against cudarc's, which is generated from `cuda.h`.
        $(#[allow(clippy::type_complexity)] const _: unsafe fn($($argument),*) -> CUresult = sys::$name;)*

        impl Functions {
            fn load() -> Result<Self, String> {
                // SAFETY: this is the name of NVIDIA's driver, and the types are those of its header.
                unsafe {
                    let library = library::open(Path::new("libcuda.so.1"))?;
                    let optional = library::function(library, "cuCtxRecordEvent").ok();
                    Ok(Self { $($name: library::function(library, stringify!($name))?,)* cuCtxRecordEvent: optional })
                }
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetErrorName(CUresult, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetAttribute(*mut c_int, sys::CUdevice_attribute, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxGetState(CUdevice, *mut c_uint, *mut c_int);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxGetDevice(*mut CUdevice);
    cuCtxSynchronize();
    cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
    cuThreadExchangeStreamCaptureMode(*mut sys::CUstreamCaptureMode);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemFreeHost(*mut c_void);
    cuPointerGetAttributes(c_uint, *mut sys::CUpointer_attribute, *mut *mut c_void, CUdeviceptr);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
    cuStreamDestroy_v2(CUstream);
    cuStreamQuery(CUstream);
    cuStreamIsCapturing(CUstream, *mut sys::CUstreamCaptureStatus);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuLaunchHostFunc(CUstream, sys::CUhostFn, *mut c_void);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventElapsedTime(*mut f32, CUevent, CUevent);
    cuModuleLoadDataEx(*mut CUmodule, *const c_void, c_uint, *mut sys::CUjit_option, *mut *mut c_void);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuLaunchKernel(CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void);
}

/// Calls a function of a [`Driver`], and turns its code into a `Result`. It needs an `unsafe` block.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {{
        let driver = $driver;
        driver.check(stringify!($name), (driver.functions.$name)($($argument),*))
    }};
}
pub(super) use call;

/// A CUDA version, as the driver numbers it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct CudaVersion(c_int);

impl CudaVersion {
    pub fn major(self) -> i32 {
        self.0 / 1000
    }
}

impl fmt::Display for CudaVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major(), self.0 % 1000 / 10)
    }
}

/// The initialised driver.
pub struct Driver {
    pub(super) functions: Functions,
    version: CudaVersion,
    generation: u64,
    contexts: Vec<OnceLock<Context>>,
}

static DRIVER: PerProcess<OnceLock<Result<Driver>>> = PerProcess::new();

/// The process generation (see [`generation`]) in which the driver was started. A forked child has another.
static STARTED_IN: AtomicU64 = AtomicU64::new(NEVER);
const NEVER: u64 = u64::MAX;

impl Driver {
    /// Returns the driver, which the first call loads and starts. A child that is forked after that cannot use CUDA.
    pub fn get() -> Result<&'static Self> {
        DRIVER.get().get_or_init(Self::start).as_ref().map_err(Clone::clone)
    }

    fn start() -> Result<Self> {
        if ![NEVER, generation()].contains(&STARTED_IN.load(Ordering::Relaxed)) {
            return Err(forked());
        }
        let functions = Functions::load().map_err(|cause| error!(Device, "no usable NVIDIA driver: {cause}"))?;
        let mut driver = Self { functions, version: CudaVersion(0), generation: generation(), contexts: Vec::new() };
        // SAFETY: the flags must be zero.
        let has_devices = match unsafe { (driver.functions.cuInit)(0) } {
            NO_DEVICE => false,
            // The driver gives this answer in a forked child if another library had started it in the parent.
            NOT_INITIALIZED => return Err(forked()),
            code => driver.check("cuInit", code).map(|()| true)?,
        };
        let mut version = 0;
        // SAFETY: the call fills an integer, and works even without a device.
        unsafe { call!(&driver, cuDriverGetVersion(&mut version)) }?;
        driver.version = CudaVersion(version);
        if driver.version < OLDEST {
            bail!(Device, "the NVIDIA driver supports CUDA {}, and {OLDEST} (driver 525) is needed", driver.version);
        }
        if !has_devices {
            return Ok(driver);
        }
        STARTED_IN.store(driver.generation, Ordering::Relaxed);
        let mut count = 0;
        // SAFETY: the call fills an integer.
        unsafe { call!(&driver, cuDeviceGetCount(&mut count)) }?;
        driver.contexts.resize_with(count as usize, OnceLock::new);
        Ok(driver)
    }

    /// The newest CUDA that the driver supports.
    pub fn version(&self) -> CudaVersion {
        self.version
    }

    /// How many GPUs are visible.
    pub fn devices(&self) -> u32 {
        self.contexts.len() as u32
    }

    pub(super) fn device(&self, ordinal: u32) -> Result<CUdevice> {
        if ordinal >= self.devices() {
            bail!(Device, "there is no cuda:{ordinal}: this process sees {} GPUs", self.devices());
        }
        let mut device = 0;
        // SAFETY: the call fills an integer.
        unsafe { call!(self, cuDeviceGet(&mut device, ordinal as c_int)) }?;
        Ok(device)
    }

    /// The ordinal of the device whose context is current on this thread, if there is one.
    pub fn current_device(&self) -> Result<Option<u32>> {
        self.check_usable()?;
        let mut context = ptr::null_mut();
        // SAFETY: the call fills a handle.
        unsafe { call!(self, cuCtxGetCurrent(&mut context)) }?;
        if context.is_null() {
            return Ok(None);
        }
        let mut device = 0;
        // SAFETY: a context is current, and the call fills an integer.
        unsafe { call!(self, cuCtxGetDevice(&mut device)) }?;
        Ok((0..self.devices()).find(|&ordinal| self.device(ordinal).is_ok_and(|candidate| candidate == device)))
    }

    /// Returns a device's primary context, which is the one that PyTorch, JAX and CuPy use. It is never released.
    pub fn context(&'static self, ordinal: u32) -> Result<&'static Context> {
        if let Some(context) = self.contexts.get(ordinal as usize).and_then(OnceLock::get) {
            return Ok(context);
        }
        // A failure, such as a full device, is not remembered. Threads that race retain the same context.
        let context = Context::retain(self, ordinal)?;
        Ok(self.contexts[ordinal as usize].get_or_init(|| context))
    }

    /// The contexts that have been used so far.
    pub fn contexts(&self) -> impl Iterator<Item = &Context> {
        self.contexts.iter().filter_map(OnceLock::get)
    }

    /// The primary contexts that any library of the process has started.
    pub fn active_contexts(&'static self) -> Result<Vec<&'static Context>> {
        let mut contexts = Vec::new();
        for ordinal in 0..self.devices() {
            let mut is_active = 0;
            // SAFETY: the call fills two integers.
            unsafe { call!(self, cuDevicePrimaryCtxGetState(self.device(ordinal)?, &mut 0, &mut is_active)) }?;
            if is_active != 0 {
                contexts.push(self.context(ordinal)?);
            }
        }
        Ok(contexts)
    }

    /// Whether [`Event::after_all_work`](super::Event::after_all_work) returns without waiting.
    pub fn can_mark_all_work(&self) -> bool {
        self.functions.cuCtxRecordEvent.is_some()
    }

    /// Fails where a call would be undefined: in a forked child, and while the process exits.
    pub(super) fn check_usable(&self) -> Result<()> {
        if self.generation != generation() {
            return Err(forked());
        }
        if is_exiting() {
            bail!(Interrupted, "the process is exiting");
        }
        Ok(())
    }

    pub(super) fn check(&self, call: &str, code: c_int) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.failure(call, code)) }
    }

    #[cold]
    fn failure(&self, call: &str, code: c_int) -> Error {
        type ByNumber = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
        let mut name = ptr::null();
        // SAFETY: a C enum is passed as an integer. The call leaves null or a static string.
        let name = unsafe {
            std::mem::transmute::<unsafe extern "C" fn(_, _) -> _, ByNumber>(self.functions.cuGetErrorName)(
                code, &mut name,
            );
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        let kind = if code == OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        let mut text = format!("{} failed with {} ({code})", call.trim_end_matches("_v2"), name.to_string_lossy());
        if STICKY.iter().any(|&sticky| sticky as c_int == code) {
            text += "; the error is sticky: it comes from earlier work of any library on this GPU, which the process \
                     cannot use again until it is restarted";
        }
        Error::new(kind, text)
    }
}

fn forked() -> Error {
    error!(
        Device,
        "CUDA cannot start, as in any child forked from a process that has used it: \
         start workers with the \"spawn\" method, or read to the CPU in them"
    )
}
