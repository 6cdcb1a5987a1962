//! Lets an event loop of Python answer the calls to zarr-python stores.

use pyo3::{buffer::PyBuffer, prelude::*};
use zarrdirect::{
    Error, ErrorKind,
    internal::sources::{self, Call, Question, Reply},
};

use crate::calls::exception;

/// A call's id, its store, its key, the name of its question, and that question's two numbers.
type CallTuple = (u64, Py<PyAny>, String, &'static str, u64, u64);

/// The descriptor that is readable while `take_calls` has something to give.
#[pyfunction]
fn calls_descriptor() -> PyResult<i32> {
    sources::calls_descriptor().map_err(exception)
}

/// Takes the new calls, and the ids of those whose answers are no longer wanted.
#[pyfunction]
fn take_calls(py: Python<'_>) -> PyResult<(Vec<CallTuple>, Vec<u64>)> {
    let (calls, abandoned) = sources::take_calls().map_err(exception)?;
    let as_tuple = |Call { id, store, key, question }| {
        let store = store.downcast_ref::<Py<PyAny>>().expect("only Python objects are relayed").clone_ref(py);
        let (name, first, second) = match question {
            Question::Whole => ("whole", 0, 0),
            Question::Range(range) => ("range", range.start, range.end),
            Question::Suffix(count) => ("suffix", count, 0),
            Question::Len => ("len", 0, 0),
            Question::Folders => ("folders", 0, 0),
        };
        (id, store, key, name, first, second)
    };
    Ok((calls.into_iter().map(as_tuple).collect(), abandoned))
}

/// Answers a call with `None`, a buffer of bytes, a length, or a list of names.
#[pyfunction]
fn answer_call(id: u64, answer: &Bound<'_, PyAny>) -> PyResult<()> {
    let reply = match answer {
        _ if answer.is_none() => Reply::Nothing,
        _ if let Ok(buffer) = PyBuffer::<u8>::get(answer) => Reply::Bytes(buffer.to_vec(answer.py())?),
        _ if let Ok(len) = answer.extract() => Reply::Len(len),
        _ => Reply::Names(answer.extract()?),
    };
    sources::answer_call(id, Ok(reply)).map_err(exception)
}

/// Fails a call. `is_refusal` says that its store denied access.
#[pyfunction]
fn fail_call(id: u64, cause: String, is_refusal: bool) -> PyResult<()> {
    let kind = if is_refusal { ErrorKind::PermissionDenied } else { ErrorKind::Io };
    sources::answer_call(id, Err(Error::new(kind, cause))).map_err(exception)
}

/// Fails every call, now and from now on.
#[pyfunction]
fn refuse_calls() -> PyResult<()> {
    sources::refuse_calls().map_err(exception)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(calls_descriptor, module)?)?;
    module.add_function(wrap_pyfunction!(take_calls, module)?)?;
    module.add_function(wrap_pyfunction!(answer_call, module)?)?;
    module.add_function(wrap_pyfunction!(fail_call, module)?)?;
    module.add_function(wrap_pyfunction!(refuse_calls, module)?)
}
