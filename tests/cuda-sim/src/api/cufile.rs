//! cuFile, as version 1.14 declares it. The host moves the bytes, and counters say which path the real library would
//! take.

mod state;

pub use state::is_registered;
use state::{ALLOW_COMPAT_MODE, DRIVER_NOT_INITIALIZED, Registered, Request, inode, open_flags, state};

use super::copy::{Place, place};
use super::{Pointer, call, enter};
use crate::driver::{Driver, Outcome};

const CUDA_DRIVER_ERROR: i32 = 5011;
const INVALID_FILE_TYPE: i32 = 5018;
const INVALID_FILE_OPEN_FLAG: i32 = 5019;
const MEMORY_ALREADY_REGISTERED: i32 = 5023;
const MEMORY_NOT_REGISTERED: i32 = 5024;
const HANDLE_NOT_REGISTERED: i32 = 5027;
const HANDLE_ALREADY_REGISTERED: i32 = 5028;
/// Codes above this are cuFile's, and those below are the system's.
const BASE_ERROR: i32 = 5000;

/// A `CUfileError_t`.
#[repr(C)]
struct Status {
    error: i32,
    cuda_error: i32,
}

/// A `CUfileDescr_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Descriptor {
    kind: i32,
    padding: i32,
    fd: i32,
}

/// A `CUfileDrvProps_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Properties {
    version: [u32; 2],
    poll_threshold: usize,
    max_direct_io_size: usize,
    status_flags: u32,
    control_flags: u32,
    feature_flags: u32,
    limits: [u32; 5],
}

impl Request {
    /// A blocking call is on no stream: it is ordered only after what the host has waited for.
    fn run_now(&self, name: &'static str) -> isize {
        let (mut guard, fault) = enter(name);
        let driver = &mut *guard;
        let device = match place(driver, self.base, 1) {
            Place::Device => driver.current().map_err(|_| CUDA_DRIVER_ERROR),
            _ => Ok(0),
        };
        let outcome =
            device.and_then(|device| self.run(&mut driver.machine, &driver.queue.host_actor(name, device), fault));
        driver.queue.accept_writes(&mut driver.machine.memory);
        drop(guard);
        to_count(outcome)
    }
}

fn to_count(outcome: Outcome<usize>) -> isize {
    match outcome {
        Ok(count) => count as isize,
        Err(code @ BASE_ERROR..) => -code as isize,
        Err(code) => {
            // SAFETY: the location is this thread's own.
            unsafe { *libc::__errno_location() = code };
            -1
        }
    }
}

#[unsafe(export_name = "cufile_cuFileRead")]
extern "C" fn read(handle: usize, base: u64, size: u64, file_offset: i64, buffer_offset: i64) -> isize {
    Request { is_write: false, handle, base, size, file_offset, buffer_offset }.run_now("cuFileRead")
}

#[unsafe(export_name = "cufile_cuFileWrite")]
extern "C" fn write(handle: usize, base: u64, size: u64, file_offset: i64, buffer_offset: i64) -> isize {
    Request { is_write: true, handle, base, size, file_offset, buffer_offset }.run_now("cuFileWrite")
}

#[unsafe(export_name = "cufile_cuFileUseCount")]
extern "C" fn use_count() -> i64 {
    let _driver = enter("cuFileUseCount");
    state().users
}

#[unsafe(export_name = "cufile_cuFileHandleDeregister")]
extern "C" fn deregister(handle: usize) {
    let (mut driver, _) = enter("cuFileHandleDeregister");
    require!(state().files.remove(&handle).is_some(), "cuFileHandleDeregister: the handle is not registered");
    driver.count("live_cufile_handles", -1);
}

/// The size and offsets are read, and the result is written, in stream order.
fn enqueue(
    driver: &mut Driver,
    stream: usize,
    result: Pointer<isize>,
    request: impl FnOnce() -> Request + Send + 'static,
) -> Outcome {
    let key = driver.own_stream(stream).map_err(|_| CUDA_DRIVER_ERROR)?;
    driver.enqueue(
        key,
        driver.call,
        Vec::new(),
        Some(Box::new(move |machine, actor| {
            let request = request();
            let fault = machine.panel.fault(if request.is_write { "cuFileWrite" } else { "cuFileRead" });
            let _ = result.set(to_count(request.run(machine, actor, fault)));
        })),
    );
    Ok(())
}

fn close(driver: &mut Driver) -> Outcome {
    let mut state = state();
    if state.users == 0 {
        return Err(DRIVER_NOT_INITIALIZED);
    }
    state.users -= 1;
    if state.users == 0 {
        driver.count("live_cufile_handles", -(std::mem::take(&mut state.files).len() as i64));
        driver.count("live_cufile_buffers", -(std::mem::take(&mut state.buffers).len() as i64));
    }
    Ok(())
}

/// Like `driver_calls`, for functions that return a `CUfileError_t`.
macro_rules! cufile_calls {
    ($(fn $name:ident($driver:tt: &mut Driver $(, $argument:tt: $type:ty)* $(,)?) -> Outcome $body:block)*) => {$(
        #[unsafe(export_name = concat!("cufile_", stringify!($name)))]
        extern "C" fn $name($($argument: $type),*) -> Status {
            Status { error: call(stringify!($name), |$driver: &mut Driver| $body), cuda_error: 0 }
        }
    )*};
}

cufile_calls!(
    fn cuFileGetVersion(driver: &mut Driver, version: Pointer<i32>) -> Outcome {
        version.set(driver.setting("cufile_version") as i32)
    }

    fn cuFileDriverOpen(driver: &mut Driver) -> Outcome {
        let mut state = state();
        state.users += i64::from(state.users > 0);
        state.open(&driver.machine)
    }

    fn cuFileDriverClose(driver: &mut Driver) -> Outcome {
        close(driver)
    }

    fn cuFileDriverClose_v2(driver: &mut Driver) -> Outcome {
        close(driver)
    }

    fn cuFileDriverGetProperties(driver: &mut Driver, result: Pointer<Properties>) -> Outcome {
        const NVME: u32 = 1 << 4;
        const STREAMS: u32 = 1 << 2;
        let mut state = state();
        state.open(&driver.machine)?;
        let is_direct = state.has_direct_path(&driver.machine);
        result.set(Properties {
            version: if is_direct { [2, 25] } else { [0, 0] },
            poll_threshold: state.sizes[10],
            max_direct_io_size: state.sizes[5],
            status_flags: if is_direct { NVME } else { 0 },
            control_flags: u32::from(state.switches[ALLOW_COMPAT_MODE]) << ALLOW_COMPAT_MODE,
            feature_flags: STREAMS,
            limits: [6, 7, 8, 9, 11].map(|parameter| state.sizes[parameter] as u32),
        })
    }

    fn cuFileSetParameterBool(_: &mut Driver, parameter: u32, value: bool) -> Outcome {
        let mut state = state();
        state.check_closed().map(|()| state.switches[parameter as usize] = value)
    }

    fn cuFileGetParameterBool(_: &mut Driver, parameter: u32, value: Pointer<bool>) -> Outcome {
        value.set(state().switches[parameter as usize])
    }

    fn cuFileSetParameterSizeT(_: &mut Driver, parameter: u32, value: usize) -> Outcome {
        let mut state = state();
        state.check_closed().map(|()| state.sizes[parameter as usize] = value)
    }

    fn cuFileGetParameterSizeT(_: &mut Driver, parameter: u32, value: Pointer<usize>) -> Outcome {
        value.set(state().sizes[parameter as usize])
    }

    fn cuFileSetParameterString(_: &mut Driver, parameter: u32, value: Pointer<std::ffi::c_char>) -> Outcome {
        require!(parameter < 3 && !value.is_null(), "cuFileSetParameterString: a bad parameter or value");
        state().check_closed()
    }

    fn cuFileHandleRegister(driver: &mut Driver, result: Pointer<usize>, descriptor: Pointer<Descriptor>) -> Outcome {
        let Descriptor { kind, fd, .. } = descriptor.get();
        let mut state = state();
        require!(kind == 1, "cuFileHandleRegister: the handle's type is {kind}, not a file descriptor");
        state.open(&driver.machine)?;
        let inode = inode(fd).ok_or(INVALID_FILE_TYPE)?;
        let flags = open_flags(fd);
        if flags & (libc::O_APPEND | libc::O_NONBLOCK | libc::O_NOATIME | libc::O_NOFOLLOW) != 0 {
            return Err(INVALID_FILE_OPEN_FLAG);
        }
        if driver.setting("udev") == 0 {
            return Err(HANDLE_NOT_REGISTERED);
        }
        if state.files.values().any(|file| file.fd == fd) {
            return Err(HANDLE_ALREADY_REGISTERED);
        }
        let handle = driver.new_handle();
        state.files.insert(handle, Registered { fd, inode, is_direct: flags & libc::O_DIRECT != 0 });
        driver.count("live_cufile_handles", 1);
        result.set(handle)
    }

    fn cuFileBufRegister(driver: &mut Driver, start: u64, length: u64, flags: i32) -> Outcome {
        require!(length > 0 && (0..4).contains(&flags), "cuFileBufRegister: a bad length or flags");
        if place(driver, start, length) == Place::Device {
            driver.current().map_err(|_| CUDA_DRIVER_ERROR)?;
        }
        let mut state = state();
        state.open(&driver.machine)?;
        if state.buffers.contains_key(&start) {
            return Err(MEMORY_ALREADY_REGISTERED);
        }
        state.buffers.insert(start, length);
        driver.count("live_cufile_buffers", 1);
        Ok(())
    }

    fn cuFileBufDeregister(driver: &mut Driver, start: u64) -> Outcome {
        state().buffers.remove(&start).ok_or(MEMORY_NOT_REGISTERED)?;
        driver.count("live_cufile_buffers", -1);
        Ok(())
    }

    fn cuFileStreamRegister(driver: &mut Driver, stream: usize, flags: u32) -> Outcome {
        require!(flags < 16, "cuFileStreamRegister: unknown flags {flags:#x}");
        driver.stream(stream);
        state().open(&driver.machine)
    }

    fn cuFileStreamDeregister(driver: &mut Driver, stream: usize) -> Outcome {
        driver.stream(stream);
        Ok(())
    }

    fn cuFileReadAsync(
        driver: &mut Driver,
        handle: usize,
        base: u64,
        size: Pointer<u64>,
        in_file: Pointer<i64>,
        in_buffer: Pointer<i64>,
        result: Pointer<isize>,
        stream: usize,
    ) -> Outcome {
        enqueue(driver, stream, result, move || Request {
            is_write: false,
            handle,
            base,
            size: size.get(),
            file_offset: in_file.get(),
            buffer_offset: in_buffer.get(),
        })
    }

    fn cuFileWriteAsync(
        driver: &mut Driver,
        handle: usize,
        base: u64,
        size: Pointer<u64>,
        in_file: Pointer<i64>,
        in_buffer: Pointer<i64>,
        result: Pointer<isize>,
        stream: usize,
    ) -> Outcome {
        enqueue(driver, stream, result, move || Request {
            is_write: true,
            handle,
            base,
            size: size.get(),
            file_offset: in_file.get(),
            buffer_offset: in_buffer.get(),
        })
    }
);
