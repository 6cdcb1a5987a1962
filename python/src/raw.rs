//! Reads and writes files as plain bytes. `zarrdirect.kvikio` is built on these classes.

use std::{
    os::fd::{BorrowedFd, RawFd},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use pyo3::{buffer::PyBuffer, prelude::*};
use zarrdirect::internal::{
    Borrowed,
    raw::{
        self, Direction, FileRange, RawFile, RegisteredMemory, RemoteFile, StartedTransfer, Storage, TransferCount,
        TransferRoute, TransferTotals, Tuning,
    },
};

use crate::{
    arguments::{parsed, seconds, storage_options},
    buffers::borrow_for,
    calls::{detached, exception, from_json, invalid},
    cuda::stream_handle,
    exchange::Purpose,
};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<File>()?;
    module.add_class::<Memory>()?;
    module.add_class::<Registration>()?;
    module.add_class::<Settings>()?;
    module.add_class::<Transfer>()?;
    module.add_function(wrap_pyfunction!(cufile_properties, module)?)?;
    module.add_function(wrap_pyfunction!(evict_all_pages, module)?)?;
    module.add_function(wrap_pyfunction!(evict_pages, module)?)?;
    module.add_function(wrap_pyfunction!(fail_at_exit, module)?)?;
    module.add_function(wrap_pyfunction!(prefers_cufile, module)?)?;
    module.add_function(wrap_pyfunction!(release_pinned, module)?)?;
    module.add_function(wrap_pyfunction!(resident_pages, module)?)?;
    module.add_function(wrap_pyfunction!(transfer_totals, module)?)
}

/// The settings of a transfer.
#[pyclass(frozen, name = "RawSettings")]
struct Settings(Tuning);

#[pymethods]
impl Settings {
    #[new]
    fn new(
        task_bytes: usize,
        tasks: usize,
        pinned_bytes: usize,
        cufile_bytes: usize,
        direct_reads: bool,
        direct_writes: bool,
        #[pyo3(from_py_with = seconds)] timeout: Duration,
    ) -> Self {
        Self(Tuning { task_bytes, tasks, pinned_bytes, cufile_bytes, direct_reads, direct_writes, timeout })
    }
}

/// A caller's buffer, which is borrowed for one transfer or one registration.
#[pyclass(name = "RawMemory")]
struct Memory {
    borrowed: Option<Borrowed>,
    direction: Direction,
    #[pyo3(get)]
    nbytes: usize,
}

#[pymethods]
impl Memory {
    /// Borrows `buffer` to `write` it to a file, or else to read into it. For `rows` it must be in C order.
    #[new]
    #[pyo3(signature = (buffer, write, rows=false))]
    fn new(buffer: &Bound<'_, PyAny>, write: bool, rows: bool) -> PyResult<Self> {
        let (direction, purpose) = match (write, rows) {
            (true, _) => (Direction::Write, Purpose::TakeBytes),
            (false, true) => (Direction::Read, Purpose::FillRows),
            (false, false) => (Direction::Read, Purpose::FillBytes),
        };
        let borrowed = borrow_for(buffer, purpose)?;
        Ok(Self { nbytes: borrowed.nbytes(), borrowed: Some(borrowed), direction })
    }

    /// Returns the first address of the device allocation that holds the buffer.
    fn allocation(&mut self) -> PyResult<u64> {
        RegisteredMemory::base(self.borrowed.as_ref().ok_or_else(used_up)?).map_err(exception)
    }

    /// Registers that allocation with cuFile, if transfers under `io` use it.
    fn register(&mut self, io: &Bound<'_, PyAny>, settings: &Settings) -> PyResult<Option<Registration>> {
        let py = io.py();
        let io = parsed(io)?;
        let memory = self.borrowed.take().ok_or_else(used_up)?;
        detached(py, || RegisteredMemory::new(memory, io, settings.0.timeout))
            .map(|kept| kept.map(|kept| Registration { _kept: kept }))
    }
}

fn used_up() -> PyErr {
    invalid("the buffer has been handed on")
}

/// Keeps device memory registered with cuFile.
#[pyclass(frozen, name = "RawRegistration")]
struct Registration {
    _kept: Arc<RegisteredMemory>,
}

/// One range as an offset and a length, or many as a buffer of such pairs.
#[derive(FromPyObject)]
enum FileRanges {
    One(u64, usize),
    Many(PyBuffer<u64>),
}

/// A local or remote file. It is closed once it and its transfers are dropped.
#[pyclass(frozen, name = "RawFile")]
struct File(Storage);

#[pymethods]
impl File {
    #[staticmethod]
    fn open(path: PathBuf, flags: i32, io: &Bound<'_, PyAny>, mapped: bool, settings: &Settings) -> PyResult<Self> {
        let py = io.py();
        let io = parsed(io)?;
        let route = if mapped { TransferRoute::Mapped } else { TransferRoute::Posix };
        let file = detached(py, || RawFile::open(path, flags, io, route, settings.0.timeout))?;
        Ok(Self(Storage::Local(Arc::new(file))))
    }

    #[staticmethod]
    fn remote(url: String, options: &Bound<'_, PyAny>, settings: &Settings) -> PyResult<Self> {
        Ok(Self(Storage::Remote(Arc::new(RemoteFile::new(url, storage_options(options)?, settings.0.timeout)))))
    }

    fn fileno(&self) -> PyResult<RawFd> {
        Ok(self.local()?.descriptor())
    }

    fn size(&self, py: Python<'_>, settings: &Settings) -> PyResult<u64> {
        detached(py, || match &self.0 {
            Storage::Local(file) => file.size(settings.0.timeout),
            Storage::Remote(object) => object.size(),
        })
    }

    fn supports_direct(&self, py: Python<'_>, settings: &Settings) -> PyResult<bool> {
        let file = self.local()?;
        detached(py, || file.supports_direct(settings.0.timeout))
    }

    fn flush(&self, py: Python<'_>, settings: &Settings) -> PyResult<()> {
        let file = self.local()?;
        detached(py, || file.flush(settings.0.timeout))
    }

    /// Empties the file, unless there is no room for the `planned` bytes.
    fn truncate(&self, py: Python<'_>, planned: u64, settings: &Settings) -> PyResult<()> {
        let file = self.local()?;
        detached(py, || file.truncate(planned, settings.0.timeout))
    }

    /// Replaces `memory` with a copy if it is a mapping of this file.
    fn unshare(&self, mut memory: PyRefMut<'_, Memory>, settings: &Settings) -> PyResult<()> {
        let file = self.local()?;
        let borrowed = memory.borrowed.take().ok_or_else(used_up)?;
        memory.borrowed = Some(detached(memory.py(), || file.unshared(borrowed, settings.0.timeout))?);
        Ok(())
    }

    /// Moves `ranges`, which lie end to end in `memory` from its byte `start` on, and gives the number of bytes.
    fn run(
        &self,
        memory: PyRefMut<'_, Memory>,
        start: usize,
        ranges: FileRanges,
        settings: &Settings,
    ) -> PyResult<usize> {
        let py = memory.py();
        let begin = self.prepare(memory, start, ranges, settings)?;
        detached(py, || begin(true)?.wait())
    }

    /// Starts the same transfer as `run` in the background.
    fn start(
        &self,
        memory: PyRefMut<'_, Memory>,
        start: usize,
        ranges: FileRanges,
        settings: &Settings,
    ) -> PyResult<Transfer> {
        let transfer = self.prepare(memory, start, ranges, settings)?(false).map_err(exception)?;
        Ok(Transfer(Box::new(transfer)))
    }

    /// Queues the transfer of one range in the order of a CUDA stream.
    fn start_on_stream(
        &self,
        mut memory: PyRefMut<'_, Memory>,
        start: usize,
        range: (u64, usize),
        settings: &Settings,
        stream: &Bound<'_, PyAny>,
    ) -> PyResult<Transfer> {
        let file = self.local()?.clone();
        let handle = stream_handle(stream)?;
        let range = FileRange { offset: range.0, len: range.1 };
        let borrowed = memory.borrowed.take().ok_or_else(used_up)?;
        let direction = memory.direction;
        // SAFETY: whoever names a stream by its handle vouches for it.
        let queue = || unsafe { raw::start_on_stream(file, direction, range, (borrowed, start), settings.0, handle) };
        detached(stream.py(), queue).map(Transfer)
    }
}

impl File {
    fn local(&self) -> PyResult<&Arc<RawFile>> {
        match &self.0 {
            Storage::Local(file) => Ok(file),
            Storage::Remote(_) => Err(invalid("the file is not local")),
        }
    }

    /// Returns a function that starts the transfer without the GIL. Its argument says whether the caller will wait.
    fn prepare(
        &self,
        mut memory: PyRefMut<'_, Memory>,
        start: usize,
        ranges: FileRanges,
        settings: &Settings,
    ) -> PyResult<impl FnOnce(bool) -> zarrdirect::Result<raw::Transfer> + Send + use<>> {
        let ranges = match ranges {
            FileRanges::One(offset, len) => vec![FileRange { offset, len }],
            FileRanges::Many(pairs) => {
                let numbers = pairs.to_vec(memory.py())?;
                numbers.as_chunks().0.iter().map(|&[offset, len]| FileRange { offset, len: len as usize }).collect()
            }
        };
        let borrowed = memory.borrowed.take().ok_or_else(used_up)?;
        let direction = memory.direction;
        let storage = self.0.clone();
        let tuning = settings.0;
        Ok(move |waiting| raw::Transfer::start(storage, direction, ranges, (borrowed, start), tuning, waiting))
    }
}

/// A transfer under way. Dropping it cancels it, unless it is queued on a stream.
#[pyclass(frozen, name = "RawTransfer")]
struct Transfer(Box<dyn StartedTransfer>);

#[pymethods]
impl Transfer {
    fn done(&self) -> bool {
        self.0.is_done()
    }

    fn result(&self, py: Python<'_>) -> PyResult<usize> {
        detached(py, || self.0.result())
    }

    fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.0.cancel());
    }
}

fn descriptor<'a>(number: RawFd) -> PyResult<BorrowedFd<'a>> {
    if number < 0 {
        return Err(exception(std::io::Error::other(format!("{number} is no file descriptor")).into()));
    }
    // SAFETY: it is only duplicated, which fails cleanly if it is not open.
    Ok(unsafe { BorrowedFd::borrow_raw(number) })
}

#[pyfunction]
fn resident_pages(py: Python<'_>, file: RawFd, offset: u64, len: u64, settings: &Settings) -> PyResult<(u64, u64)> {
    let file = descriptor(file)?;
    detached(py, || raw::cache::resident(file, offset, len, settings.0.timeout))
}

#[pyfunction]
fn evict_pages(py: Python<'_>, file: RawFd, offset: i64, len: i64, sync: bool, settings: &Settings) -> PyResult<()> {
    let file = descriptor(file)?;
    detached(py, || raw::cache::evict(file, offset, len, sync, settings.0.timeout))
}

#[pyfunction]
fn evict_all_pages(py: Python<'_>, control: PathBuf, level: u8, sync: bool, settings: &Settings) -> PyResult<bool> {
    detached(py, || raw::cache::evict_all(control, level, sync, settings.0.timeout))
}

/// Makes the process end with status 1, once the interpreter has shut down in good order.
#[pyfunction]
fn fail_at_exit() {
    raw::fail_at_exit();
}

#[pyfunction]
fn release_pinned(py: Python<'_>) -> usize {
    py.detach(raw::release_idle_pinned)
}

#[pyfunction]
fn prefers_cufile(io: &Bound<'_, PyAny>, settings: &Settings) -> PyResult<bool> {
    let py = io.py();
    let io = parsed(io)?;
    detached(py, || raw::prefers_cufile(io, settings.0.timeout))
}

#[pyfunction]
fn cufile_properties<'py>(py: Python<'py>, settings: &Settings) -> PyResult<Bound<'py, PyAny>> {
    let properties = detached(py, || raw::cufile_properties(settings.0.timeout))?;
    from_json(py, &serde_json::json!(properties).to_string())
}

/// Returns the nanoseconds in which any transfer was under way, and counts for each route and direction: transfers,
/// failures, bytes asked for, bytes moved and nanoseconds.
#[pyfunction]
fn transfer_totals() -> (u128, [[[u64; 5]; 2]; 4]) {
    let TransferTotals { by_route, busy } = TransferTotals::now();
    let numbers = |counts: TransferCount| {
        [counts.count, counts.failed, counts.requested, counts.moved, counts.duration.as_nanos() as u64]
    };
    (busy.as_nanos(), by_route.map(|route| route.map(numbers)))
}
