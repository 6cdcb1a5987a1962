//! Start-up, devices, primary contexts and error names.

use std::ffi::{CStr, c_char};
use std::sync::atomic::Ordering;

use super::Pointer;
use super::module::{MAX_SHARED, MAX_SHARED_OPT_IN};
use crate::driver::{CONTEXTS, Driver, INVALID_CONTEXT, INVALID_VALUE, OWNER, Outcome, context_handle};

const NO_DEVICE: i32 = 100;
const INVALID_DEVICE: i32 = 101;

const ERRORS: [(i32, &CStr, &CStr); 27] = [
    (0, c"CUDA_SUCCESS", c"no error"),
    (1, c"CUDA_ERROR_INVALID_VALUE", c"invalid argument"),
    (2, c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory"),
    (3, c"CUDA_ERROR_NOT_INITIALIZED", c"initialization error"),
    (4, c"CUDA_ERROR_DEINITIALIZED", c"driver shutting down"),
    (34, c"CUDA_ERROR_STUB_LIBRARY", c"the driver is a stub library"),
    (46, c"CUDA_ERROR_DEVICE_UNAVAILABLE", c"the device is busy or unavailable"),
    (100, c"CUDA_ERROR_NO_DEVICE", c"no device is detected"),
    (101, c"CUDA_ERROR_INVALID_DEVICE", c"invalid device ordinal"),
    (201, c"CUDA_ERROR_INVALID_CONTEXT", c"invalid device context"),
    (214, c"CUDA_ERROR_ECC_UNCORRECTABLE", c"uncorrectable ECC error"),
    (218, c"CUDA_ERROR_INVALID_PTX", c"the PTX did not compile"),
    (222, c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION", c"the PTX is newer than the driver"),
    (400, c"CUDA_ERROR_INVALID_HANDLE", c"invalid resource handle"),
    (500, c"CUDA_ERROR_NOT_FOUND", c"named symbol not found"),
    (600, c"CUDA_ERROR_NOT_READY", c"device not ready"),
    (700, c"CUDA_ERROR_ILLEGAL_ADDRESS", c"illegal memory access"),
    (701, c"CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", c"too many resources requested for launch"),
    (702, c"CUDA_ERROR_LAUNCH_TIMEOUT", c"the launch timed out"),
    (712, c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED", c"the memory is already registered"),
    (713, c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED", c"the memory is not registered"),
    (716, c"CUDA_ERROR_MISALIGNED_ADDRESS", c"misaligned address"),
    (719, c"CUDA_ERROR_LAUNCH_FAILED", c"unspecified launch failure"),
    (801, c"CUDA_ERROR_NOT_SUPPORTED", c"operation not supported"),
    (803, c"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", c"the driver's parts do not match"),
    (900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", c"not permitted while a stream is capturing"),
    (999, c"CUDA_ERROR_UNKNOWN", c"unknown error"),
];

fn answer(text: Option<&CStr>, result: Pointer<*const c_char>) -> i32 {
    let _ = result.set(text.map_or(std::ptr::null(), CStr::as_ptr));
    if text.is_some() { 0 } else { INVALID_VALUE }
}

#[unsafe(export_name = "cuda_cuGetErrorName")]
extern "C" fn error_name(code: i32, result: Pointer<*const c_char>) -> i32 {
    answer(ERRORS.iter().find(|error| error.0 == code).map(|error| error.1), result)
}

#[unsafe(export_name = "cuda_cuGetErrorString")]
extern "C" fn error_string(code: i32, result: Pointer<*const c_char>) -> i32 {
    answer(ERRORS.iter().find(|error| error.0 == code).map(|error| error.2), result)
}

fn device(driver: &Driver, ordinal: i32) -> Outcome<usize> {
    usize::try_from(ordinal).ok().filter(|&device| device < driver.retained.len()).ok_or(INVALID_DEVICE)
}

/// The list ends at the first entry that names no device.
fn visible_devices(installed: usize) -> usize {
    std::env::var("CUDA_VISIBLE_DEVICES").map_or(installed, |list| {
        list.split(',').take_while(|entry| entry.trim().parse().is_ok_and(|ordinal: usize| ordinal < installed)).count()
    })
}

/// A `CUdevice_attribute`.
fn attribute(driver: &Driver, device: usize, attribute: i32) -> i64 {
    match attribute {
        1..=3 => 1024,                                   // threads in a block, and along its x and y
        4 => 64,                                         // threads along a block's z
        5 => i32::MAX.into(),                            // blocks along a grid's x
        6 | 7 => 65535,                                  // blocks along its y and z
        8 => MAX_SHARED as i64,                          // shared memory of a block
        10 => 32,                                        // the warp size
        16 => driver.setting("multiprocessors"),         // their count
        17 | 18 | 20 | 34 | 50 => 0, // no time limit, not integrated, default mode, PCI device, domain
        19 | 31 | 41 | 91 | 99 | 115 | 116 => 1, // mapping, concurrency, unified addresses, registering, pools, RDMA
        33 => device as i64 + 1,     // the PCI bus
        39 => 2048,                  // threads on a multiprocessor
        40 => 2,                     // copy engines
        75 => driver.setting("compute_capability") / 10, // its major part
        76 => driver.setting("compute_capability") % 10, // its minor part
        97 => MAX_SHARED_OPT_IN as i64, // shared memory of a block that asks for more
        _ => violation!("device attribute {attribute} is not modelled"),
    }
}

driver_calls!(
    fn cuInit(driver: &mut Driver, flags: u32) -> Outcome {
        require!(flags == 0, "cuInit: the flags must be 0");
        if driver.retained.is_empty() {
            driver.retained = vec![0; visible_devices(driver.setting("devices") as usize)];
        }
        if driver.retained.is_empty() {
            return Err(NO_DEVICE);
        }
        OWNER.store(std::process::id(), Ordering::Relaxed);
        Ok(())
    }

    fn cuDriverGetVersion(driver: &mut Driver, version: Pointer<i32>) -> Outcome {
        version.set(driver.setting("driver_version") as i32)
    }

    fn cuDeviceGetCount(driver: &mut Driver, count: Pointer<i32>) -> Outcome {
        count.set(driver.retained.len() as i32)
    }

    fn cuDeviceGet(driver: &mut Driver, result: Pointer<i32>, ordinal: i32) -> Outcome {
        result.set(device(driver, ordinal)? as i32)
    }

    fn cuDeviceGetName(driver: &mut Driver, name: Pointer<c_char>, room: i32, ordinal: i32) -> Outcome {
        name.set_text(room as usize, &format!("Simulated GPU {}", device(driver, ordinal)?))
    }

    fn cuDeviceGetPCIBusId(driver: &mut Driver, id: Pointer<c_char>, room: i32, ordinal: i32) -> Outcome {
        id.set_text(room as usize, &format!("0000:{:02X}:00.0", device(driver, ordinal)? + 1))
    }

    fn cuDeviceTotalMem_v2(driver: &mut Driver, bytes: Pointer<usize>, ordinal: i32) -> Outcome {
        device(driver, ordinal)?;
        bytes.set(driver.setting("memory") as usize)
    }

    fn cuDeviceGetAttribute(driver: &mut Driver, value: Pointer<i32>, which: i32, ordinal: i32) -> Outcome {
        value.set(attribute(driver, device(driver, ordinal)?, which) as i32)
    }

    fn cuDevicePrimaryCtxRetain(driver: &mut Driver, context: Pointer<usize>, ordinal: i32) -> Outcome {
        let device = device(driver, ordinal)?;
        driver.retained[device] += 1;
        driver.count("live_contexts", (driver.retained[device] == 1).into());
        context.set(context_handle(device))
    }

    fn cuDevicePrimaryCtxRelease_v2(driver: &mut Driver, ordinal: i32) -> Outcome {
        let device = driver.context(context_handle(device(driver, ordinal)?));
        driver.retained[device] -= 1;
        if driver.retained[device] == 0 {
            driver.destroy_context(device);
            driver.count("live_contexts", -1);
        }
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState(
        driver: &mut Driver,
        ordinal: i32,
        flags: Pointer<u32>,
        active: Pointer<i32>,
    ) -> Outcome {
        active.set((driver.retained[device(driver, ordinal)?] > 0).into())?;
        flags.set(0)
    }

    fn cuCtxCreate_v2(_: &mut Driver, _context: Pointer<usize>, _flags: u32, _ordinal: i32) -> Outcome {
        violation!("cuCtxCreate: only primary contexts are modelled")
    }

    fn cuCtxDestroy_v2(_: &mut Driver, _context: usize) -> Outcome {
        violation!("cuCtxDestroy: a primary context must be released, not destroyed")
    }

    fn cuGetExportTable(_: &mut Driver, table: Pointer<usize>, _id: usize) -> Outcome {
        // NVRTC asks any driver that it finds for private tables, and works even if it gets none.
        table.set(0).and(Err(INVALID_VALUE))
    }

    fn cuCtxGetCurrent(_: &mut Driver, context: Pointer<usize>) -> Outcome {
        context.set(CONTEXTS.with_borrow(|stack| stack.last().copied().map_or(0, context_handle)))
    }

    fn cuCtxGetDevice(_: &mut Driver, result: Pointer<i32>) -> Outcome {
        result.set(CONTEXTS.with_borrow(|stack| stack.last().copied()).ok_or(INVALID_CONTEXT)? as i32)
    }

    fn cuCtxSetCurrent(driver: &mut Driver, context: usize) -> Outcome {
        CONTEXTS.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend((context != 0).then(|| driver.context(context)));
        });
        Ok(())
    }

    fn cuCtxPushCurrent_v2(driver: &mut Driver, context: usize) -> Outcome {
        CONTEXTS.with_borrow_mut(|stack| stack.push(driver.context(context)));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(_: &mut Driver, context: Pointer<usize>) -> Outcome {
        let device = CONTEXTS.with_borrow_mut(|stack| stack.pop());
        context.set_if_wanted(context_handle(
            device.unwrap_or_else(|| violation!("cuCtxPopCurrent: no context is current")),
        ))
    }

    fn cuCtxSynchronize(driver: &mut Driver) -> Outcome {
        require!(driver.setting("capture") == 0, "cuCtxSynchronize breaks another thread's graph capture, in any mode");
        driver.synchronize(driver.current()?)
    }

    fn cuCtxGetStreamPriorityRange(driver: &mut Driver, least: Pointer<i32>, greatest: Pointer<i32>) -> Outcome {
        driver.current()?;
        least.set_if_wanted(0)?;
        greatest.set_if_wanted(-5)
    }
);
