//! The native side of `zarrdirect.trace`, which records the stages of reads.

use std::{path::PathBuf, sync::Mutex};

use pyo3::prelude::*;
use zarrdirect::internal::{self, Content, Output};

use crate::calls::{detached, invalid};

/// A trace that is being recorded, and the file that it will be written to.
#[pyclass(frozen, module = "zarrdirect._native")]
pub struct Trace(Mutex<Option<(zarrdirect::Trace, Output)>>);

#[pymethods]
impl Trace {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        detached(py, || {
            let output = Output::new(&path, Content::Trace)?;
            Ok(Self(Mutex::new(Some((zarrdirect::Trace::start()?, output)))))
        })
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        let taken = self.0.lock().ok().and_then(|mut slot| slot.take());
        let (trace, output) = taken.ok_or_else(|| invalid("the trace is finished"))?;
        detached(py, || output.write(|file| trace.finish(file)))
    }
}

/// Ends one phase of a training loop in the current trace, if there is one. Only `"next batch"` and `"train step"` are
/// shown.
#[pyfunction]
pub fn trace_lap(name: &str) {
    internal::trace_lap(["next batch", "train step"].into_iter().find(|known| *known == name));
}
