//! `zarrdirect doctor` shows what this machine offers and why each missing part is missing, and runs the GPU
//! self-check.

use std::{
    fmt,
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::Duration,
};

use indicatif::BinaryBytes;
use serde::Serialize;

use super::report::Report;
use crate::{
    Io,
    cuda::{Context, CuFile, Driver, Nvcomp},
    error::{Error, Printable, Result, bail, error},
    gpu::{self, CheckOutcome},
    io::{backend::Backend, sys},
    memory::{Buffer, CudaBuffer, Side},
    pipeline,
    runtime::{JobHandle, ThreadQuota, blocking, interrupted, machine, named_wait},
};

/// How long any one probe may take.
const TIMEOUT: Duration = Duration::from_secs(60);

/// The size of a test read.
const PAGE: usize = 4096;

/// The most entries below a folder that are searched for a file to read.
const SEARCH_ENTRIES: usize = 1000;

/// Before Linux 5.12 io_uring's rings are locked memory, and a ring needs about this much.
const LEAST_LOCKED_BYTES: u64 = 64 << 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// A file or folder on the storage to test. It is only read
    #[arg(default_value = ".")]
    path: PathBuf,
    /// With "cufile", open cuFile even where nothing shows that GPUDirect Storage is there
    #[arg(long, default_value_t)]
    io: Io,
}

#[derive(Serialize)]
pub struct Diagnosis {
    zarrdirect: &'static str,
    system: String,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: String,
    status: Status,
    detail: String,
    remedy: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// The part is absent. Reads still work, but more slowly or not to a GPU.
    Missing,
    /// The part is present but does not work.
    Failed,
}

impl Check {
    fn new(name: impl Into<String>, found: Result<String>, remedy: &str) -> Self {
        let (status, detail, remedy) = match found {
            Ok(detail) => (Status::Ok, detail, None),
            Err(cause) => (Status::Missing, cause.to_string(), Some(remedy.into())),
        };
        Self { name: name.into(), status, detail, remedy }
    }

    fn failed(name: String, cause: Error, remedy: &str) -> Self {
        Self { status: Status::Failed, ..Self::new(name, Err(cause), remedy) }
    }
}

/// Runs a probe that may block for ever, as a broken driver or a dead mount can make it.
fn probe<T: Send + 'static>(name: &'static str, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    JobHandle::start(
        &ThreadQuota::new(None),
        TIMEOUT,
        named_wait(name, "", "an answer", async { blocking(work).await? }),
    )
    .wait()
}

pub fn run(arguments: &Arguments) -> Result<Diagnosis> {
    let path = arguments.path.clone();
    let file = probe("the file system", move || find_file(&path));
    if let Some(error) = file.as_ref().err().filter(|error| error.store().is_some()) {
        return Err(error.clone());
    }
    let driver = probe("the NVIDIA driver", Driver::get);
    let extra = if driver.as_ref().is_ok_and(|driver| driver.version().major() >= 13) { "cu13" } else { "cu12" };
    let install = format!("pip install \"zarrdirect[{extra}]\"");
    let summary = driver.clone().and_then(|driver| match driver.devices() {
        0 => bail!(Device, "it supports CUDA {}, but sees no GPU", driver.version()),
        devices => Ok(format!("CUDA {}, {devices} visible", driver.version())),
    });
    let remedy = "install NVIDIA driver 525 or later, check CUDA_VISIBLE_DEVICES, and start a container with --gpus all; \
                  until then tensors are read to the CPU";
    let mut checks = vec![Check::new("driver", summary, remedy)];

    let nvcomp = Nvcomp::get().map(|nvcomp| format!("{} at {}", nvcomp.version(), nvcomp.path().display()));
    checks.push(Check::new(
        "nvCOMP",
        nvcomp,
        &format!("{install}; it is optional, and used only where it measures faster than our kernels"),
    ));
    if let Ok(driver) = &driver {
        let marks = match driver.can_mark_all_work() {
            true => Ok("memory is reused without waiting for the device".into()),
            false => Err(error!(Device, "the driver supports CUDA {}, and lacks cuCtxRecordEvent", driver.version())),
        };
        let remedy = "install NVIDIA driver 555 or later; until then handing tensors to PyTorch or CuPy waits for the \
                      device once in 64 tensors or 256 MiB";
        checks.push(Check::new("hand-over", marks, remedy));
    }
    let ordinals = 0..driver.as_ref().map_or(0, |driver| driver.devices());
    for ordinal in ordinals.clone() {
        interrupted()?;
        check_device(ordinal, &install, &mut checks);
    }

    let target = file.clone();
    let worth_opening = match arguments.io {
        _ if ordinals.is_empty() => Err(error!(Device, "it needs a GPU")),
        Io::CuFile => Ok(()),
        _ => CuFile::check_likely_direct().map_err(|cause| error!(Device, "{cause}; --io cufile tries it anyway")),
    };
    let direct = worth_opening
        .and_then(|()| probe("cuFile", move || read_by_cufile(gpu::default_ordinal().unwrap_or(0), &target?)));
    let remedy = format!(
        "{install}, load the nvidia-fs kernel module, and keep the data on storage that supports it (see gdscheck -p); \
         until then reads go through pinned memory"
    );
    checks.push(Check::new("GPUDirect Storage", direct, &remedy));

    let uring = Backend::uring().map(|_| "available".into()).map_err(|cause| error!(Unsupported, "{cause}"));
    let remedy = "use Linux 5.6 or later, set the sysctl kernel.io_uring_disabled to 0, and let a container's seccomp \
                  profile allow it; until then threads call pread";
    checks.push(Check::new("io_uring", uring, remedy));
    let remedy = "name a store on a file system that has it, such as ext4, XFS or Lustre; without it, data sets larger \
                  than memory pass through the page cache";
    checks.push(Check::new("O_DIRECT", probe("O_DIRECT", move || read_direct(&file?)), remedy));
    let remedy = "raise it with ulimit -l, or docker run --ulimit memlock=-1; only io_uring before Linux 5.12 needs it";
    checks.push(Check::new("locked memory", locked_memory(), remedy));
    interrupted()?;

    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let os = std::env::consts::OS;
    let arch = std::env::consts::ARCH;
    let memory = BinaryBytes(machine::memory());
    let system = format!("{os} {} {arch}, {} cores, {memory}", kernel.trim(), machine::cores());
    Ok(Diagnosis { zarrdirect: env!("CARGO_PKG_VERSION"), system, checks })
}

fn check_device(ordinal: u32, install: &str, checks: &mut Vec<Check>) {
    let name = format!("cuda:{ordinal}");
    let found = probe("the self-check", move || {
        Ok((Driver::get()?.properties(ordinal)?, pipeline::long_check(ordinal, TIMEOUT)?))
    });
    let (device, outcomes) = match found {
        Ok(found) => found,
        Err(cause) => {
            return checks.push(Check::failed(
                name,
                cause,
                "see nvidia-smi: the GPU may be full, faulty or another process's alone",
            ));
        }
    };
    let (major, minor) = device.compute_capability;
    let memory = BinaryBytes(device.memory as u64);
    let detail = format!(
        "{}, compute capability {major}.{minor}, {} multiprocessors, {memory}",
        device.name, device.multiprocessors
    );
    checks.push(Check::new(&name, Ok(detail), ""));
    for (feature, outcome) in outcomes {
        let name = format!("{name} {}", feature.to_string().trim_start_matches("the "));
        checks.push(match outcome {
            CheckOutcome::Passed => Check::new(name, Ok("reads what the CPU reads".into()), ""),
            CheckOutcome::Missing(cause) if Nvcomp::get().is_err() => Check::new(name, Err(cause), install),
            CheckOutcome::Missing(cause) => Check::new(name, Err(cause), "see the assemble kernel"),
            CheckOutcome::Failed(cause) => {
                let remedy = format!("the kernels need compute capability 7.0, and nvCOMP must suit the driver ({install}); otherwise please report this output");
                Check::failed(name, cause, &remedy)
            }
        });
    }
}

/// Finds a file of at least one page at or below `path`. If `path` itself is bad, the error names it as its store.
fn find_file(path: &Path) -> Result<PathBuf> {
    fs::metadata(path).map_err(|error| Error::from(error).at(&path.display().to_string(), ""))?;
    let mut paths = vec![path.to_owned()];
    for _ in 0..SEARCH_ENTRIES {
        let Some(next) = paths.pop() else { break };
        if fs::metadata(&next).is_ok_and(|status| status.is_file() && status.len() >= PAGE as u64)
            && File::open(&next).is_ok()
        {
            return Ok(next);
        }
        paths.extend(fs::read_dir(next).into_iter().flatten().flatten().take(SEARCH_ENTRIES).map(|entry| entry.path()));
    }
    bail!(NotFound, "it is not tested, since {} holds no file of {PAGE} bytes to read", path.display())
}

fn read_direct(path: &Path) -> Result<String> {
    let file = File::open(path)?;
    if !sys::set_direct(&file, true) {
        bail!(Unsupported, "the file system of {} refuses it", path.display());
    }
    file.read_exact_at(&mut Buffer::new(PAGE)?, 0)?;
    Ok(format!("read {}", path.display()))
}

fn read_by_cufile(ordinal: u32, path: &Path) -> Result<String> {
    let context = Context::get(ordinal)?;
    let cufile = CuFile::get(context)?;
    let library = format!("cuFile {} at {}", cufile.version(), cufile.path().display());
    let read = || {
        cufile.check_direct()?;
        let file = File::open(path)?;
        let buffer = CudaBuffer::new(context, Side::Device, 1 << 20)?;
        sys::set_direct(&file, true);
        buffer.register(cufile);
        // SAFETY: the buffer is new, and larger than the read.
        unsafe { cufile.register_file(context, file)?.read(context, buffer.address(), 0, PAGE, 0) }
    };
    read().map_err(|error| error.within(&library))?;
    Ok(format!("{library} read {} with its compatibility mode off", path.display()))
}

fn locked_memory() -> Result<String> {
    match machine::locked_limit() {
        None => Ok("unlimited".into()),
        Some(bytes) if bytes >= LEAST_LOCKED_BYTES => {
            Ok(format!("{}, which does not limit CUDA's pinned memory", BinaryBytes(bytes)))
        }
        Some(bytes) => bail!(Limit, "it is limited to {}", BinaryBytes(bytes)),
    }
}

impl Report for Diagnosis {
    fn succeeded(&self) -> bool {
        self.checks.iter().all(|check| check.status != Status::Failed)
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "zarrdirect {} on {}\n", self.zarrdirect, self.system)?;
        let width = self.checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
        for Check { name, status, detail, remedy } in &self.checks {
            let status = ["ok", "missing", "FAILED"][*status as usize];
            writeln!(f, "{status:8} {name:width$}  {}", Printable(detail))?;
            remedy.iter().try_for_each(|remedy| writeln!(f, "{:8} {:width$}  remedy: {remedy}", "", ""))?;
        }
        Ok(())
    }
}
