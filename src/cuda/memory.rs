//! Allocations of device memory and of pinned host memory.
//!
//! Dropping either kind waits for all work on the device, as [`Context::synchronize`] does. So they are kept in pools,
//! which drop them only on the user's thread.

mod huge_pages;

use std::{
    ffi::{c_int, c_uint, c_void},
    ptr::{self, NonNull},
};

use cudarc::driver::sys::{self, CUmemorytype, CUpointer_attribute as Attribute};
use huge_pages::HugePages;

use super::{
    Context,
    driver::{Driver, call},
};
use crate::error::{Result, error};

/// Memory of one device, aligned to 256 bytes.
pub struct DeviceMemory {
    context: &'static Context,
    address: u64,
    len: usize,
}

impl DeviceMemory {
    pub fn new(context: &'static Context, len: usize) -> Result<Self> {
        let _entered = context.enter()?;
        let mut address = 0;
        // SAFETY: the context is current, and the call fills an address.
        unsafe { call!(context.driver, cuMemAlloc_v2(&mut address, len.max(1))) }
            .map_err(|error| error.within(format_args!("cannot allocate {len} bytes on cuda:{}", context.ordinal())))?;
        Ok(Self { context, address, len })
    }

    pub fn context(&self) -> &'static Context {
        self.context
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the allocation is ours, and whoever queues work on it keeps it until that is done.
            unsafe { (self.context.driver.functions.cuMemFree_v2)(self.address) };
        }
    }
}

/// Page-locked host memory, which every device can copy from. The driver locks it, so `ulimit -l` does not apply.
pub struct PinnedMemory {
    context: &'static Context,
    start: NonNull<u8>,
    len: usize,
    /// Our own mapping, if the driver did not allocate the memory but only locked it.
    mapping: Option<HugePages>,
}

// SAFETY: it is plain memory with one owner.
unsafe impl Send for PinnedMemory {}
// SAFETY: as above.
unsafe impl Sync for PinnedMemory {}

impl PinnedMemory {
    pub fn new(context: &'static Context, len: usize) -> Result<Self> {
        // The driver's own allocation uses small pages, and other threads' CUDA calls wait while it faults them in.
        let mapping = HugePages::new(len);
        let _entered = context.enter()?;
        if let Some(mapping) = mapping {
            let start = mapping.start();
            // SAFETY: the context is current, and the pages stay mapped until they are unregistered.
            let registered = unsafe {
                call!(
                    context.driver,
                    cuMemHostRegister_v2(start.as_ptr().cast(), len, sys::CU_MEMHOSTREGISTER_PORTABLE)
                )
            };
            // Some virtual machines and sandboxes cannot register memory.
            if registered.is_ok() {
                return Ok(Self { context, start, len, mapping: Some(mapping) });
            }
        }
        let mut start = ptr::null_mut();
        // SAFETY: the context is current, and the call fills a pointer. It is not write-combined: the CPU reads it.
        unsafe { call!(context.driver, cuMemHostAlloc(&mut start, len.max(1), sys::CU_MEMHOSTALLOC_PORTABLE)) }
            .map_err(|error| error.within(format_args!("cannot pin {len} bytes of host memory")))?;
        let start = NonNull::new(start.cast()).ok_or_else(|| error!(Device, "cuMemHostAlloc returned no memory"))?;
        Ok(Self { context, start, len, mapping: None })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        let Ok(_entered) = self.context.enter() else { return std::mem::forget(self.mapping.take()) };
        let functions = &self.context.driver.functions;
        let release = if self.mapping.is_some() { functions.cuMemHostUnregister } else { functions.cuMemFreeHost };
        // SAFETY: the allocation is ours, and whoever queues work on it keeps it until that is done.
        unsafe { release(self.as_ptr().cast()) };
    }
}

/// The kind of memory that the driver finds at an address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Allocation {
    /// The driver does not know the address. It is ordinary host memory, or not mapped at all.
    Unknown,
    Pinned,
    /// Memory of the device of this ordinal, managed memory included.
    Device(u32),
}

impl Context {
    /// Returns the device's free memory and its total memory, in bytes.
    pub fn free_and_total_memory(&self) -> Result<(usize, usize)> {
        let _entered = self.enter()?;
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the context is current, and the call fills two numbers.
        unsafe { call!(self.driver, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok((free, total))
    }

    /// Returns the address range of the allocation on this device that contains `address`.
    pub fn allocation_around(&self, address: u64) -> Result<std::ops::Range<u64>> {
        let _entered = self.enter()?;
        let mut start = 0;
        let mut len = 0;
        // SAFETY: the context is current, and the call fills two numbers.
        unsafe { call!(self.driver, cuMemGetAddressRange_v2(&mut start, &mut len, address)) }?;
        Ok(start..start + len as u64)
    }
}

impl Driver {
    pub fn allocation(&self, address: u64) -> Result<Allocation> {
        self.check_usable()?;
        let mut attributes =
            [Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL];
        let (mut kind, mut ordinal): (c_uint, c_int) = (0, 0);
        let mut values: [*mut c_void; 2] = [(&raw mut kind).cast(), (&raw mut ordinal).cast()];
        // SAFETY: each value has its attribute's type. An unknown address is no error, and needs no context.
        unsafe { call!(self, cuPointerGetAttributes(2, attributes.as_mut_ptr(), values.as_mut_ptr(), address)) }?;
        Ok(match kind {
            0 => Allocation::Unknown,
            kind if kind == CUmemorytype::CU_MEMORYTYPE_HOST as c_uint => Allocation::Pinned,
            _ => Allocation::Device(ordinal as u32),
        })
    }
}
