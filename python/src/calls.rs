//! Calls the Rust library from Python: without the GIL, interruptible by Ctrl-C, and with errors turned into
//! exceptions.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    rc::Rc,
};

use pyo3::{exceptions::PyRuntimeWarning, prelude::*};
use zarrdirect::{Error, ErrorKind, internal};

thread_local! {
    static DETACHED: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside [`detached`], and so does not hold the GIL.
pub fn is_detached() -> bool {
    DETACHED.get()
}

/// Runs `work` without the GIL. If a signal handler raises an exception, as Ctrl-C's does, any wait in `work` ends.
pub fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> zarrdirect::Result<T> + Send) -> PyResult<T> {
    let (result, raised) = py.detach(|| {
        let raised = Rc::new(Cell::new(None));
        let slot = raised.clone();
        let check = move || {
            DETACHED.set(false);
            let error = Python::try_attach(|py| py.check_signals().err()).flatten();
            DETACHED.set(true);
            error.map(|error| slot.set(Some(error))).is_some()
        };
        DETACHED.set(true);
        let result = catch_unwind(AssertUnwindSafe(|| internal::interruptible(check, work)));
        DETACHED.set(false);
        (result, raised.take())
    });
    for warning in internal::take_warnings() {
        py.import("warnings")?.call_method1("warn", (warning, py.get_type::<PyRuntimeWarning>()))?;
    }
    match (raised, result) {
        (Some(raised), _) => Err(raised),
        (None, Ok(result)) => result.map_err(exception),
        (None, Err(panic)) => Err(exception(internal::bug(&*panic))),
    }
}

/// Converts an error to the matching subclass of `zarrdirect.Error`.
pub fn exception(error: Error) -> PyErr {
    Python::attach(|py| {
        let details =
            (format!("{:?}", error.kind()), error.to_string(), error.store(), error.key(), error.raw_os_error());
        let made = py.import("zarrdirect._errors").and_then(|errors| errors.call_method1("make", details));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

/// Makes the `zarrdirect.InvalidError` for a bad argument.
pub fn invalid(cause: impl Into<String>) -> PyErr {
    exception(Error::new(ErrorKind::InvalidArgument, cause))
}

/// Parses JSON into Python objects.
pub fn from_json<'py>(py: Python<'py>, text: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("json")?.call_method1("loads", (text,))
}
