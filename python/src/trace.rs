//! Traces of a run's stages.

use std::{fs::File, path::PathBuf, sync::Mutex};

use pyo3::prelude::*;
use zarrdirect::{Error, internal};

use crate::calls::{detached, exception, invalid};

/// A trace that is being taken, and the file that it goes to.
#[pyclass(frozen, module = "zarrdirect._native")]
pub struct Trace(Mutex<Option<(zarrdirect::Trace, File)>>);

#[pymethods]
impl Trace {
    #[new]
    fn new(path: PathBuf) -> PyResult<Self> {
        let trace = zarrdirect::Trace::start().map_err(exception)?;
        let file = File::create(&path).map_err(|cause| {
            let error = Error::from(cause);
            exception(Error::new(error.kind(), format!("cannot write a trace to {}: {error}", path.display())))
        })?;
        Ok(Self(Mutex::new(Some((trace, file)))))
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        let taken = self.0.lock().ok().and_then(|mut slot| slot.take());
        let (trace, file) = taken.ok_or_else(|| invalid("the trace is finished"))?;
        detached(py, || trace.finish(file))
    }
}

/// Ends a part of a training loop in any trace: `"next batch"`, `"train step"`, or else one that is not shown.
#[pyfunction]
pub fn trace_lap(name: &str) {
    internal::trace_lap(["next batch", "train step"].into_iter().find(|known| *known == name));
}
