//! A GPU's properties, and its primary CUDA context.

use std::{ffi::CStr, marker::PhantomData, ptr, sync::Mutex};

use cudarc::driver::sys::{CUcontext, CUdevice_attribute as Attribute, CUstreamCaptureMode};

use super::{
    Stream,
    driver::{Driver, call},
    exit::ActiveCall,
};
use crate::error::Result;

/// The properties of a GPU. Querying them creates no context, and so takes none of the GPU's memory.
#[derive(Debug, Clone)]
pub struct Properties {
    pub name: String,
    pub compute_capability: (u32, u32),
    pub multiprocessors: u32,
    pub memory: usize,
    /// The PCI address in Linux's spelling, such as `0000:3b:00.0`.
    pub pci_address: String,
}

impl Driver {
    pub fn properties(&self, ordinal: u32) -> Result<Properties> {
        let device = self.device(ordinal)?;
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the call fills an integer.
            unsafe { call!(self, cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as u32)
        };
        let mut name = [0u8; 256];
        let mut memory = 0;
        // SAFETY: the calls fill an integer, and a buffer of the stated length.
        unsafe {
            call!(self, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
            call!(self, cuDeviceTotalMem_v2(&mut memory, device))?;
        }
        Ok(Properties {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            compute_capability: (
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            memory,
            pci_address: format!(
                "{:04x}:{:02x}:{:02x}.0",
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
            ),
        })
    }
}

/// A device's primary context.
pub struct Context {
    pub(super) driver: &'static Driver,
    ordinal: u32,
    pub(super) handle: CUcontext,
    pub(super) idle_streams: Mutex<Vec<Stream>>,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// A guard that keeps a context current on this thread until it is dropped.
pub(super) struct ContextGuard {
    driver: &'static Driver,
    outer_mode: CUstreamCaptureMode,
    on_this_thread: PhantomData<*const ()>,
    _call: ActiveCall,
}

impl Context {
    /// Returns the primary context of a device, and starts the driver if that has not happened yet.
    pub fn get(ordinal: u32) -> Result<&'static Self> {
        Driver::get()?.context(ordinal)
    }

    pub(super) fn retain(driver: &'static Driver, ordinal: u32) -> Result<Self> {
        let device = driver.device(ordinal)?;
        let mut handle = ptr::null_mut();
        // SAFETY: the call fills a handle.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        super::guard_exit();
        Ok(Self { driver, ordinal, handle, idle_streams: Mutex::default() })
    }

    pub fn driver(&self) -> &'static Driver {
        self.driver
    }

    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    /// Fails in a forked child and while the process exits, when the context must not be used.
    pub fn check_usable(&self) -> Result<()> {
        self.driver.check_usable()
    }

    /// Makes the context current, and switches this thread to relaxed stream capture. Without that switch, an
    /// allocation or a query here would break a CUDA graph that another thread is capturing.
    pub(super) fn enter(&self) -> Result<ContextGuard> {
        self.check_usable()?;
        let _call = ActiveCall::begin()?;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is retained for good, and `ContextGuard` undoes both calls on this thread.
        unsafe {
            call!(self.driver, cuCtxPushCurrent_v2(self.handle))?;
            (self.driver.functions.cuThreadExchangeStreamCaptureMode)(&mut mode);
        }
        Ok(ContextGuard { driver: self.driver, outer_mode: mode, on_this_thread: PhantomData, _call })
    }

    /// Runs `work` with this context current, so that other libraries see its device as the current one.
    pub fn make_current<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        self.enter().map(|_entered| work())
    }

    /// Waits for all work on the device, including that of other libraries. Call it only on the user's own thread: on a
    /// background thread it could deadlock against a collective that the user has not finished queueing.
    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the context is current.
        unsafe { call!(self.driver, cuCtxSynchronize()) }
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: this undoes `enter`, on the same thread.
        unsafe {
            (self.driver.functions.cuThreadExchangeStreamCaptureMode)(&mut self.outer_mode);
            (self.driver.functions.cuCtxPopCurrent_v2)(&mut ptr::null_mut());
        }
    }
}
