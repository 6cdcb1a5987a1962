//! cuFile, the library of GPUDirect Storage, which moves file data to and from device memory.
//!
//! Without the direct path, cuFile silently falls back to a compatibility mode that is slower than our own pinned
//! buffers. So it is first opened with that mode forbidden, and a read that then succeeds is known to be direct. cuFile
//! is never closed, since closing it at exit can crash.

mod host;

use std::{
    collections::BTreeMap,
    env,
    ffi::{c_char, c_int, c_void},
    fs::File,
    io,
    ops::Range,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    ptr,
    sync::{Arc, Mutex, OnceLock},
};

use super::{Context, DeviceMemory, Driver, library};
use crate::{
    error::{Error, Result, error},
    runtime::{PerProcess, lock},
};

// The declarations of `cufile.h`. tests/python/gpu/test_toolchain.py checks them against it.
const PARAM_PROPERTIES_ALLOW_COMPAT_MODE: c_int = 1;
const PARAM_FORCE_COMPAT_MODE: c_int = 2;
const PARAM_ENV_LOGFILE_PATH: c_int = 1;
const HANDLE_TYPE_OPAQUE_FD: c_int = 1;

#[repr(C)]
struct CuFileStatus {
    code: c_int,
    driver_code: c_int,
}

#[repr(C)]
struct CuFileDescriptor {
    kind: c_int,
    handle: DescriptorHandle,
    fs_ops: *const c_void,
}

#[repr(C)]
union DescriptorHandle {
    fd: c_int,
    opaque: *mut c_void,
}

#[repr(C)]
#[derive(Default)]
struct DriverProperties {
    version: [u32; 2],
    poll_threshold: usize,
    max_direct_io_size: usize,
    status_flags: u32,
    control_flags: u32,
    feature_flags: u32,
    max_device_cache_size: u32,
    per_buffer_cache_size: u32,
    max_pinned_memory_size: u32,
    batch_limits: [u32; 2],
}

const CONTROL_POLL_MODE: u32 = 1 << 0;
const CONTROL_ALLOW_COMPAT_MODE: u32 = 1 << 1;

/// The properties of cuFile and its kernel module, under the names that kvikIO uses. Sizes are in KiB.
#[derive(Debug, Clone, serde::Serialize)]
pub struct CuFileProperties {
    library_version: (c_int, c_int),
    is_gds_available: bool,
    major_version: u32,
    minor_version: u32,
    allow_compat_mode: bool,
    poll_mode: bool,
    poll_thresh_size: usize,
    max_device_cache_size: u32,
    per_buffer_cache_size: u32,
    max_pinned_memory_size: u32,
}

type TransferFunction = unsafe extern "C" fn(*mut c_void, *mut c_void, usize, i64, i64) -> isize;

struct Functions {
    driver_open: unsafe extern "C" fn() -> CuFileStatus,
    handle_register: unsafe extern "C" fn(*mut *mut c_void, *mut CuFileDescriptor) -> CuFileStatus,
    handle_deregister: unsafe extern "C" fn(*mut c_void),
    buffer_register: unsafe extern "C" fn(*const c_void, usize, c_int) -> CuFileStatus,
    buffer_deregister: unsafe extern "C" fn(*const c_void) -> CuFileStatus,
    read: TransferFunction,
    write: TransferFunction,
    // Old versions of cuFile lack the remaining functions.
    get_version: Option<unsafe extern "C" fn(*mut c_int) -> CuFileStatus>,
    get_properties: Option<unsafe extern "C" fn(*mut DriverProperties) -> CuFileStatus>,
    get_bool: Option<unsafe extern "C" fn(c_int, *mut bool) -> CuFileStatus>,
    set_bool: Option<unsafe extern "C" fn(c_int, bool) -> CuFileStatus>,
    set_string: Option<unsafe extern "C" fn(c_int, *const c_char) -> CuFileStatus>,
}

impl Functions {
    fn load(path: &Path) -> Result<Self, String> {
        // SAFETY: a library of this name is cuFile, and the types are those of its header.
        unsafe {
            let library = library::open(path)?;
            Ok(Self {
                driver_open: library::function(library, "cuFileDriverOpen")?,
                handle_register: library::function(library, "cuFileHandleRegister")?,
                handle_deregister: library::function(library, "cuFileHandleDeregister")?,
                buffer_register: library::function(library, "cuFileBufRegister")?,
                buffer_deregister: library::function(library, "cuFileBufDeregister")?,
                read: library::function(library, "cuFileRead")?,
                write: library::function(library, "cuFileWrite")?,
                get_version: library::function(library, "cuFileGetVersion").ok(),
                get_properties: library::function(library, "cuFileDriverGetProperties").ok(),
                get_bool: library::function(library, "cuFileGetParameterBool").ok(),
                set_bool: library::function(library, "cuFileSetParameterBool").ok(),
                set_string: library::function(library, "cuFileSetParameterString").ok(),
            })
        }
    }

    /// Allows or forbids the compatibility mode, and returns whether cuFile accepted the setting. It does not once any
    /// library in the process has opened cuFile.
    fn allow_compatibility(&self, allow: bool) -> bool {
        // SAFETY: the parameter is a boolean one.
        self.set_bool.is_some_and(|set| unsafe { set(PARAM_PROPERTIES_ALLOW_COMPAT_MODE, allow) }.code == 0)
    }

    fn is_off(&self, parameter: c_int) -> bool {
        let mut value = true;
        // SAFETY: the call fills a boolean.
        self.get_bool.is_some_and(|get| unsafe { get(parameter, &mut value) }.code == 0) && !value
    }

    /// Queries cuFile's properties. The call needs a current context, and opens cuFile if it is not open yet.
    fn properties(&self) -> Result<DriverProperties> {
        let get = self.get_properties.ok_or_else(|| error!(Device, "this cuFile cannot tell its properties"))?;
        // The buffer is larger than the struct, since a later version may add fields.
        let mut room = <[DriverProperties; 8]>::default();
        // SAFETY: the call fills one such struct.
        unsafe { get(room.as_mut_ptr()) }.check("cuFileDriverGetProperties")?;
        let [reported, ..] = room;
        Ok(reported)
    }

    /// Whether the opened library has its compatibility mode neither allowed nor forced.
    fn is_compatibility_off(&self) -> bool {
        if self.get_bool.is_some() {
            return self.is_off(PARAM_PROPERTIES_ALLOW_COMPAT_MODE) && self.is_off(PARAM_FORCE_COMPAT_MODE);
        }
        // cuFile 1.13, which PyTorch's CUDA 12.8 wheels load, has no parameters.
        let forced = env::var("CUFILE_FORCE_COMPAT_MODE").is_ok_and(|value| value.eq_ignore_ascii_case("true"));
        !forced && self.properties().is_ok_and(|reported| reported.control_flags & CONTROL_ALLOW_COMPAT_MODE == 0)
    }
}

const REGISTER_FILE: &str = "cuFileHandleRegister";

/// The codes with which cuFile refuses a file because of its file system. It would refuse every other file there too.
const FILE_SYSTEM_REFUSALS: [c_int; 4] = [5008, 5027, 5030, 5034];

fn failure(call: &str, code: c_int) -> Error {
    let meaning = match code {
        5001 => "the nvidia-fs kernel module is not loaded",
        5004 => "the nvidia-fs kernel module is of another version",
        5007 => "this platform has no GPUDirect Storage",
        5008 | 5034 => "this file system has no GPUDirect Storage",
        5009 => "this GPU has no GPUDirect Storage",
        5011 => "the CUDA driver failed",
        5018 => "it is not a regular file",
        5019 | 5020 => "the file is not open for direct I/O",
        5025 => "access was refused",
        5027 | 5030 if call == REGISTER_FILE => {
            "cuFile cannot tell the file's drive, as happens without a udev database; in a container, mount /run/udev"
        }
        5033 => "the nvidia-fs kernel module cannot be set up",
        5036 => "the GPU's memory cannot be pinned",
        _ => "see CUfileOpError in cufile.h",
    };
    error!(Device, "{call} failed with code {code}: {meaning}")
}

impl CuFileStatus {
    fn check(self, call: &str) -> Result<()> {
        if self.code == 0 { Ok(()) } else { Err(failure(call, self.code)) }
    }
}

/// The cuFile library, loaded and opened.
pub struct CuFile {
    functions: Functions,
    path: PathBuf,
    version: c_int,
    direct: Result<()>,
    /// The code with which cuFile has refused each file system, by device number. It is remembered because a refusal is
    /// slow.
    refused: Mutex<BTreeMap<u64, c_int>>,
}

impl CuFile {
    /// Whether this machine appears to have GPUDirect Storage. Opening cuFile takes about a second and changes settings
    /// of the whole process, so it is skipped otherwise.
    pub fn is_likely_direct() -> bool {
        Self::check_likely_direct().is_ok()
    }

    /// As [`Self::is_likely_direct`], with the reason if it is not.
    pub fn check_likely_direct() -> Result<()> {
        host::check_likely_direct()
    }

    /// Returns the library, which the first call loads and opens. That call blocks.
    pub fn get(context: &'static Context) -> Result<&'static Self> {
        static CUFILE: PerProcess<OnceLock<Result<CuFile>>> = PerProcess::new();
        let _entered = context.enter()?;
        CUFILE.get().get_or_init(|| Self::open(context.driver)).as_ref().map_err(Clone::clone)
    }

    fn open(driver: &Driver) -> Result<Self> {
        let wheels: &[&str] = if driver.version().major() >= 13 {
            &["nvidia/cu13/lib", "nvidia/cufile/lib"]
        } else {
            &["nvidia/cufile/lib"]
        };
        let loaded = library::first_usable(library::candidates(&["libcufile.so.0"], wheels), Functions::load);
        let (functions, path) = loaded.map_err(|cause| error!(Device, "no usable cuFile: {cause}"))?;
        let mut version = 0;
        if let Some(get_version) = functions.get_version {
            // SAFETY: the call fills an integer.
            unsafe { get_version(&mut version) };
        }
        host::check_safe_to_open(version)?;
        if let (Some(set), None) = (functions.set_string, env::var_os("CUFILE_LOGFILE_PATH")) {
            // SAFETY: the parameter is a text one. It asks cuFile to drop no log into the working directory.
            unsafe { set(PARAM_ENV_LOGFILE_PATH, c"/dev/null".as_ptr()) };
        }

        // SAFETY: a context is current.
        let open = || unsafe { (functions.driver_open)() }.check("cuFileDriverOpen");
        let forbidden = functions.allow_compatibility(false);
        let direct = match open() {
            Ok(()) if functions.is_compatibility_off() => Ok(()),
            Ok(()) => Err(error!(
                Device,
                "cuFile's compatibility mode cannot be turned off, so no read is proven direct; set \
                 CUFILE_ALLOW_COMPAT_MODE=false, and leave CUFILE_FORCE_COMPAT_MODE unset"
            )),
            Err(cause) if forbidden && functions.allow_compatibility(true) => open().map(|()| Err(cause))?,
            Err(cause) => return Err(cause),
        };
        super::guard_exit();
        Ok(Self { functions, path, version, direct, refused: Mutex::default() })
    }

    /// Succeeds if every successful transfer is known to take the direct path. Otherwise the error says why that is not
    /// known.
    pub fn check_direct(&self) -> Result<()> {
        self.direct.clone()
    }

    pub fn version(&self) -> String {
        format!("{}.{}", self.version / 1000, self.version % 1000 / 10)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn properties(&self, context: &Context) -> Result<CuFileProperties> {
        let _entered = context.enter()?;
        let reported = self.functions.properties()?;
        Ok(CuFileProperties {
            library_version: (self.version / 1000, self.version % 1000 / 10),
            is_gds_available: reported.version != [0, 0],
            major_version: reported.version[0],
            minor_version: reported.version[1],
            allow_compat_mode: reported.control_flags & CONTROL_ALLOW_COMPAT_MODE != 0,
            poll_mode: reported.control_flags & CONTROL_POLL_MODE != 0,
            poll_thresh_size: reported.poll_threshold,
            max_device_cache_size: reported.max_device_cache_size,
            per_buffer_cache_size: reported.per_buffer_cache_size,
            max_pinned_memory_size: reported.max_pinned_memory_size,
        })
    }

    /// Registers a file for transfers. The direct path needs it to be open with `O_DIRECT`.
    pub fn register_file(&'static self, context: &'static Context, file: File) -> Result<CuFileHandle> {
        let _entered = context.enter()?;
        let file_system = file.metadata()?.dev();
        if let Some(&code) = lock(&self.refused).get(&file_system) {
            return Err(failure(REGISTER_FILE, code));
        }
        let mut handle = ptr::null_mut();
        let mut union = DescriptorHandle { opaque: ptr::null_mut() };
        union.fd = file.as_raw_fd();
        let mut descriptor = CuFileDescriptor { kind: HANDLE_TYPE_OPAQUE_FD, handle: union, fs_ops: ptr::null() };
        // SAFETY: the descriptor stays open for as long as the handle lives.
        let status = unsafe { (self.functions.handle_register)(&mut handle, &mut descriptor) };
        if FILE_SYSTEM_REFUSALS.contains(&status.code) {
            lock(&self.refused).insert(file_system, status.code);
        }
        status.check(REGISTER_FILE)?;
        Ok(CuFileHandle { library: self, context, handle, file })
    }

    /// Registers long-lived memory, so that storage can write to it directly. Otherwise cuFile copies through a buffer
    /// of its own.
    pub fn register_memory(&'static self, memory: Arc<DeviceMemory>) -> Result<Registration> {
        let context = memory.context();
        let start = memory.address();
        // SAFETY: these are the addresses of `memory`.
        unsafe { self.register_range(context, start..start + memory.len() as u64, memory) }
    }

    /// As [`Self::register_memory`], for another library's memory.
    ///
    /// # Safety
    ///
    /// `owner` keeps these addresses allocated on the device of `context`.
    pub unsafe fn register_range(
        &'static self,
        context: &'static Context,
        addresses: Range<u64>,
        owner: Arc<dyn Send + Sync>,
    ) -> Result<Registration> {
        let _entered = context.enter()?;
        let Range { start, end } = addresses;
        // SAFETY: the memory stays allocated for as long as it is registered.
        unsafe { (self.functions.buffer_register)(start as _, (end - start) as usize, 0) }
            .check("cuFileBufRegister")?;
        Ok(Registration { library: self, context, start, _owner: owner })
    }
}

/// Device memory that is registered with cuFile.
pub struct Registration {
    library: &'static CuFile,
    context: &'static Context,
    start: u64,
    _owner: Arc<dyn Send + Sync>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: this address was registered.
            unsafe { (self.library.functions.buffer_deregister)(self.start as _) };
        }
    }
}

/// A file that is registered with cuFile. Its transfers block, and are not ordered with any stream.
pub struct CuFileHandle {
    library: &'static CuFile,
    context: &'static Context,
    handle: *mut c_void,
    file: File,
}

// SAFETY: cuFile's calls are thread-safe.
unsafe impl Send for CuFileHandle {}
// SAFETY: as above.
unsafe impl Sync for CuFileHandle {}

impl CuFileHandle {
    /// Reads `len` bytes at `position` of the file to `base + offset` on `device`. It returns the number of bytes read,
    /// which is less only at the end of the file. For registered memory, `base` must be the registered address.
    ///
    /// # Safety
    ///
    /// The range is allocated, and no queued work or other thread uses it.
    pub unsafe fn read(&self, device: &Context, base: u64, offset: usize, len: usize, position: u64) -> Result<usize> {
        let _entered = device.enter()?;
        // SAFETY: the caller vouches for the range.
        unsafe { self.transfer(("cuFileRead", self.library.functions.read), base, offset, len, position) }
    }

    /// Writes `len` bytes from `base + offset` on `device` to `position`, and returns how many were written.
    ///
    /// # Safety
    ///
    /// The range is allocated, and no queued work or other thread writes it.
    pub unsafe fn write(&self, device: &Context, base: u64, offset: usize, len: usize, position: u64) -> Result<usize> {
        let _entered = device.enter()?;
        // SAFETY: the caller vouches for the range.
        unsafe { self.transfer(("cuFileWrite", self.library.functions.write), base, offset, len, position) }
    }

    unsafe fn transfer(
        &self,
        (name, call): (&str, TransferFunction),
        base: u64,
        offset: usize,
        len: usize,
        position: u64,
    ) -> Result<usize> {
        let mut done = 0;
        while done < len {
            let file_offset = (position + done as u64) as i64;
            let offset = (offset + done) as i64;
            // SAFETY: the caller vouches for the range, of which this is the rest.
            match unsafe { call(self.handle, base as _, len - done, file_offset, offset) } {
                0 => break,
                -1 => return Err(Error::from(io::Error::last_os_error()).within(name)),
                code if code < 0 => return Err(failure(name, -code as c_int)),
                moved => done += moved as usize,
            }
            // A direct read of the file's last block ends at an unaligned offset, from which no further read may start.
            if done < len && name == "cuFileRead" && position + done as u64 >= self.file.metadata()?.len() {
                break;
            }
        }
        Ok(done)
    }
}

impl Drop for CuFileHandle {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the handle is ours, and no transfer borrows it.
            unsafe { (self.library.functions.handle_deregister)(self.handle) };
        }
    }
}
