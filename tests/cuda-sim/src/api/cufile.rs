//! cuFile, as version 1.14 declares it. The host moves the bytes, and counters say which way a real one would.

use std::collections::BTreeMap;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard};

use super::copy::{Place, place};
use super::{Pointer, call, enter};
use crate::driver::{Driver, Outcome};
use crate::order::Actor;
use crate::queue::Machine;

const DRIVER_NOT_INITIALIZED: i32 = 5001;
const IO_NOT_SUPPORTED: i32 = 5008;
const CUDA_DRIVER_ERROR: i32 = 5011;
const INVALID_FILE_TYPE: i32 = 5018;
const INVALID_FILE_OPEN_FLAG: i32 = 5019;
const MEMORY_ALREADY_REGISTERED: i32 = 5023;
const MEMORY_NOT_REGISTERED: i32 = 5024;
const DRIVER_ALREADY_OPEN: i32 = 5026;
const HANDLE_ALREADY_REGISTERED: i32 = 5028;
/// Codes above this are cuFile's, and those below are the system's.
const BASE_ERROR: i32 = 5000;

const ALLOW_COMPAT_MODE: usize = 1;
const FORCE_COMPAT_MODE: usize = 2;
const DIRECT_ALIGNMENT: u64 = 4096;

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

struct Registered {
    fd: i32,
    inode: u64,
    is_direct: bool,
}

struct State {
    users: i64,
    switches: [bool; 12],
    sizes: [usize; 12],
    files: BTreeMap<usize, Registered>,
    /// The start and length of each registered buffer.
    buffers: BTreeMap<u64, u64>,
}

/// Taken only under the driver's lock.
fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State {
        users: 0,
        switches: [false, true, false, false, true, false, true, false, false, false, false, false],
        sizes: [0, 128, 4, 8192, 4, 16384, 131_072, 1024, 33_554_432, 128, 4, 5000],
        files: BTreeMap::new(),
        buffers: BTreeMap::new(),
    });
    STATE.lock().expect("panics abort")
}

pub fn is_registered(start: u64) -> bool {
    state().buffers.contains_key(&start)
}

impl State {
    fn has_direct_path(&self, machine: &Machine) -> bool {
        machine.panel.is_on("gds") && !self.switches[FORCE_COMPAT_MODE]
    }

    /// Opens the driver if it is closed, as most calls do.
    fn open(&mut self, machine: &Machine) -> Outcome {
        if self.users == 0 {
            require!(
                machine.panel.setting("cufile_version") < 1170 || std::path::Path::new("/proc/modules").exists(),
                "cuFile 1.17 and later never finish opening on a machine without /proc/modules"
            );
            let switch = |name| std::env::var(name).ok().map(|value| value.eq_ignore_ascii_case("true"));
            for (index, name) in
                [(ALLOW_COMPAT_MODE, "CUFILE_ALLOW_COMPAT_MODE"), (FORCE_COMPAT_MODE, "CUFILE_FORCE_COMPAT_MODE")]
            {
                self.switches[index] = switch(name).unwrap_or(self.switches[index]);
            }
            if !self.has_direct_path(machine) && !self.switches[ALLOW_COMPAT_MODE] {
                return Err(DRIVER_NOT_INITIALIZED);
            }
            self.users = 1;
        }
        Ok(())
    }

    fn check_closed(&self) -> Outcome {
        if self.users == 0 { Ok(()) } else { Err(DRIVER_ALREADY_OPEN) }
    }
}

fn borrow_file(fd: i32) -> ManuallyDrop<File> {
    require!(fd >= 0, "cuFile: {fd} is not a descriptor");
    // SAFETY: the file is never closed through this value.
    ManuallyDrop::new(unsafe { File::from_raw_fd(fd) })
}

fn inode(fd: i32) -> Option<u64> {
    borrow_file(fd)
        .metadata()
        .ok()
        .filter(|found| found.is_file())
        .map(|found| std::os::unix::fs::MetadataExt::ino(&found))
}

fn open_flags(fd: i32) -> i32 {
    // SAFETY: this only asks about the descriptor.
    unsafe { libc::fcntl(fd, libc::F_GETFL) }
}

struct Request {
    is_write: bool,
    handle: usize,
    base: u64,
    size: u64,
    file_offset: i64,
    buffer_offset: i64,
}

impl Request {
    /// Returns the count of bytes, or a system's or cuFile's error code.
    fn run(&self, machine: &mut Machine, actor: &Actor, fault: Option<i32>) -> Outcome<usize> {
        let (state, name) = (state(), &actor.stamp.name);
        let file = state.files.get(&self.handle).unwrap_or_else(|| violation!("{name}: the handle is not registered"));
        require!(inode(file.fd) == Some(file.inode), "{name}: the handle's descriptor has been closed");
        require!(self.file_offset >= 0 && self.buffer_offset >= 0, "{name}: an offset is negative");
        let (file_offset, address) = (self.file_offset as u64, self.base + self.buffer_offset as u64);
        let buffer = state.buffers.get(&self.base);
        require!(
            buffer.is_none_or(|length| address + self.size <= self.base + length),
            "{name}: it runs past the registered buffer"
        );
        let size = match fault {
            Some(0) => self.size.div_ceil(2),
            Some(code) => return Err(code),
            None => self.size,
        };
        let is_aligned = [self.size, file_offset, address].iter().all(|value| value.is_multiple_of(DIRECT_ALIGNMENT));
        let counter = match state.has_direct_path(machine) && file.is_direct {
            true if is_aligned && buffer.is_some() => "cufile_direct_bytes",
            true => "cufile_bounced_bytes",
            false if state.switches[ALLOW_COMPAT_MODE] => "cufile_compat_bytes",
            false => return Err(IO_NOT_SUPPORTED),
        };

        // A second descriptor without O_DIRECT takes any alignment, as cuFile does.
        let errno = |error: std::io::Error| error.raw_os_error().unwrap_or(libc::EIO);
        if open_flags(file.fd) & libc::O_ACCMODE == if self.is_write { libc::O_RDONLY } else { libc::O_WRONLY } {
            return Err(libc::EBADF);
        }
        let path = format!("/proc/self/fd/{}", file.fd);
        let file = File::options().read(!self.is_write).write(self.is_write).open(path).map_err(errno)?;
        let memory = &mut machine.memory;
        let pageable = memory.find(address).is_none() && !memory.is_device_address(address);
        if !pageable && let Err(problem) = memory.holder(address, self.size) {
            violation!("{name}: {} bytes at {address:#x} are {problem}", self.size);
        }
        let host = |size: u64| Pointer(address as *mut u8).slice(size as usize);
        let size = if self.is_write {
            let bytes = if pageable { host(size) } else { memory.read(actor, address, size) };
            file.write_all_at(bytes, file_offset).map_err(errno)?;
            size
        } else {
            let size = size.min(file.metadata().map_err(errno)?.len().saturating_sub(file_offset));
            let bytes = if pageable { host(size) } else { memory.write(actor, address, size) };
            file.read_exact_at(bytes, file_offset).map_err(errno)?;
            size
        };
        machine.panel.add(counter, size as i64);
        Ok(size as usize)
    }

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
        let (Descriptor { kind, fd, .. }, mut state) = (descriptor.get(), state());
        require!(kind == 1, "cuFileHandleRegister: the handle's type is {kind}, not a file descriptor");
        state.open(&driver.machine)?;
        let (inode, flags) = (inode(fd).ok_or(INVALID_FILE_TYPE)?, open_flags(fd));
        if flags & (libc::O_APPEND | libc::O_NONBLOCK | libc::O_NOATIME | libc::O_NOFOLLOW) != 0 {
            return Err(INVALID_FILE_OPEN_FLAG);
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
