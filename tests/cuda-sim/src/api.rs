//! The exported functions, with the signatures of NVIDIA's headers.
//!
//! Each is exported as `LIBRARY_NAME`, and `run` links a stand-in in which `NAME` jumps to it.

#![allow(non_snake_case, reason = "the names are NVIDIA's")]

use std::ffi::{CStr, c_char};
use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::driver::{self, Driver, NOT_INITIALIZED, OWNER, Outcome};

/// Exports functions of the driver. Each body gets the locked [`Driver`] first.
macro_rules! driver_calls {
    ($(fn $name:ident($driver:tt: &mut Driver $(, $argument:tt: $type:ty)* $(,)?) -> Outcome $body:block)*) => {$(
        #[unsafe(export_name = concat!("cuda_", stringify!($name)))]
        extern "C" fn $name($($argument: $type),*) -> i32 {
            $crate::api::driver_call(stringify!($name), |$driver: &mut Driver| $body)
        }
    )*};
}

mod context;
mod control;
mod copy;
mod cufile;
mod decompress;
mod memory;
mod module;
mod nvcomp;
mod stream;

/// The injected fault `*` covers the calls whose names start with one of these.
const CREATING_OR_QUEUEING: [&str; 12] = [
    "cuMemAlloc",
    "cuMemHostAlloc",
    "cuMemHostRegister",
    "cuMemcpy",
    "cuMemset",
    "cuLaunch",
    "cuModuleLoad",
    "cuStreamCreate",
    "cuStreamWait",
    "cuEventCreate",
    "cuEventRecord",
    "cuCtxRecordEvent",
];

/// Locks the driver and counts the call. It also returns the error code of any fault that is injected into the call.
fn enter(name: &'static str) -> (std::sync::MutexGuard<'static, Driver>, Option<i32>) {
    let mut driver = driver::lock(name);
    let panel = &mut driver.machine.panel;
    panel.add(&format!("calls.{name}"), 1);
    let is_swept = CREATING_OR_QUEUEING.iter().any(|prefix| name.starts_with(prefix));
    let fault = panel.fault(name).or_else(|| if is_swept { panel.fault("*") } else { None });
    (driver, fault)
}

fn call(name: &'static str, body: impl FnOnce(&mut Driver) -> Outcome) -> i32 {
    let (mut driver, fault) = enter(name);
    let code = fault.or_else(|| body(&mut driver).err()).unwrap_or(0);
    if name == "cuMemAlloc_v2" && code == 0 {
        let delay = Duration::from_millis(driver.machine.panel.setting("allocation_delay") as u64);
        drop(driver);
        std::thread::sleep(delay);
    }
    code
}

fn driver_call(name: &'static str, body: impl FnOnce(&mut Driver) -> Outcome) -> i32 {
    // These two are how a program finds out that it cannot use CUDA.
    if driver::is_forked() && ["cuInit", "cuDeviceGetCount"].contains(&name) {
        return NOT_INITIALIZED;
    }
    call(name, |driver| {
        let is_ready = OWNER.load(Ordering::Relaxed) != 0 || ["cuInit", "cuDriverGetVersion"].contains(&name);
        if is_ready { body(driver) } else { Err(NOT_INITIALIZED) }
    })
}

/// A pointer argument. The C caller promises that it is null or valid for what the function does with it.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct Pointer<T>(*mut T);

// SAFETY: a pointer goes into deferred work only where the C function uses it in stream order.
unsafe impl<T> Send for Pointer<T> {}

impl<T: Copy> Pointer<T> {
    fn is_null(self) -> bool {
        self.0.is_null()
    }

    fn at(self, index: usize) -> Self {
        Self(self.0.wrapping_add(index))
    }

    fn cast<U>(self) -> Pointer<U> {
        Pointer(self.0.cast())
    }

    fn get(self) -> T {
        self.slice(1)[0]
    }

    fn set(self, value: T) -> Outcome {
        require!(!self.is_null(), "a result's pointer is null");
        // SAFETY: see the type.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    fn set_if_wanted(self, value: T) -> Outcome {
        if self.is_null() { Ok(()) } else { self.set(value) }
    }

    fn slice<'a>(self, length: usize) -> &'a mut [T] {
        require!(!self.is_null(), "an argument's pointer is null");
        // SAFETY: see the type.
        unsafe { std::slice::from_raw_parts_mut(self.0, length) }
    }
}

impl Pointer<c_char> {
    fn text(self) -> String {
        require!(!self.is_null(), "a string is null");
        // SAFETY: see the type.
        unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned()
    }

    /// Writes as much of `text` as fits, followed by a zero byte.
    fn set_text(self, room: usize, text: &str) -> Outcome {
        let length = text.len().min(room.checked_sub(1).ok_or(driver::INVALID_VALUE)?);
        self.cast::<u8>().slice(length).copy_from_slice(&text.as_bytes()[..length]);
        self.at(length).set(0)
    }
}
