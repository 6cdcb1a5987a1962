//! What cuFile has registered, and one transfer between a file and memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard};

use crate::api::Pointer;
use crate::driver::Outcome;
use crate::order::Actor;
use crate::panel::OWN_CUFILE_VERSION;
use crate::queue::Machine;

pub const DRIVER_NOT_INITIALIZED: i32 = 5001;
const IO_NOT_SUPPORTED: i32 = 5008;
const DRIVER_ALREADY_OPEN: i32 = 5026;

pub const ALLOW_COMPAT_MODE: usize = 1;
const FORCE_COMPAT_MODE: usize = 2;
const DIRECT_ALIGNMENT: u64 = 4096;

pub struct Registered {
    pub fd: i32,
    pub inode: u64,
    pub is_direct: bool,
}

pub struct State {
    pub users: i64,
    pub switches: [bool; 12],
    pub sizes: [usize; 12],
    pub files: BTreeMap<usize, Registered>,
    /// The start and length of each registered buffer.
    pub buffers: BTreeMap<u64, u64>,
}

/// This lock is taken only while the driver's lock is held.
pub fn state() -> MutexGuard<'static, State> {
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
    pub fn has_direct_path(&self, machine: &Machine) -> bool {
        machine.panel.is_on("gds") && !self.switches[FORCE_COMPAT_MODE]
    }

    /// Opens the driver if it is closed, as most calls do.
    pub fn open(&mut self, machine: &Machine) -> Outcome {
        if self.users == 0 {
            let exists = |path| std::path::Path::new(path).exists();
            require!(
                machine.panel.setting("cufile_version") == OWN_CUFILE_VERSION || exists("/proc/modules"),
                "cuFile never finishes opening on a machine without /proc/modules"
            );
            require!(
                !exists("/proc/driver/nvidia-fs") || exists("/dev/nvidia-fs0"),
                "cuFile closes descriptor 0 where nvidia-fs is loaded and has no device node"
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

    pub fn check_closed(&self) -> Outcome {
        if self.users == 0 { Ok(()) } else { Err(DRIVER_ALREADY_OPEN) }
    }
}

fn borrow_file(fd: i32) -> ManuallyDrop<File> {
    require!(fd >= 0, "cuFile: {fd} is not a descriptor");
    // SAFETY: the file is never closed through this value.
    ManuallyDrop::new(unsafe { File::from_raw_fd(fd) })
}

pub fn inode(fd: i32) -> Option<u64> {
    borrow_file(fd)
        .metadata()
        .ok()
        .filter(|found| found.is_file())
        .map(|found| std::os::unix::fs::MetadataExt::ino(&found))
}

pub fn open_flags(fd: i32) -> i32 {
    // SAFETY: this only asks about the descriptor.
    unsafe { libc::fcntl(fd, libc::F_GETFL) }
}

pub struct Request {
    pub is_write: bool,
    pub handle: usize,
    pub base: u64,
    pub size: u64,
    pub file_offset: i64,
    pub buffer_offset: i64,
}

impl Request {
    /// Returns the count of bytes, or a system's or cuFile's error code.
    pub fn run(&self, machine: &mut Machine, actor: &Actor, fault: Option<i32>) -> Outcome<usize> {
        let state = state();
        let name = &actor.stamp.name;
        let file = state.files.get(&self.handle).unwrap_or_else(|| violation!("{name}: the handle is not registered"));
        require!(inode(file.fd) == Some(file.inode), "{name}: the handle's descriptor has been closed");
        require!(self.file_offset >= 0 && self.buffer_offset >= 0, "{name}: an offset is negative");
        let file_offset = self.file_offset as u64;
        let address = self.base + self.buffer_offset as u64;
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
}
