//! A read that runs in the background.

use pyo3::prelude::*;
use zarrdirect::{Error, ErrorKind, PendingRead};

use crate::{arguments, calls::detached, tensor::Tensor};

/// A read that runs in the background. Call `result()`, or `await` it. Dropping it cancels the read.
#[pyclass(frozen, module = "zarrdirect")]
pub struct Future(pub PendingRead);

#[pymethods]
impl Future {
    /// Whether `result()` would return at once.
    fn done(&self) -> bool {
        self.0.is_done()
    }

    /// Waits for the tensor. If `timeout` seconds pass first, this raises `TimeoutError` and the read goes on.
    #[pyo3(signature = (timeout=None))]
    fn result(&self, py: Python<'_>, timeout: Option<&Bound<'_, PyAny>>) -> PyResult<Tensor> {
        let patience = timeout.map(arguments::seconds).transpose()?;
        detached(py, || match patience {
            Some(patience) if !self.0.wait_for(patience)? => {
                Err(Error::new(ErrorKind::Timeout, format!("the read is still under way after {patience:?}")))
            }
            _ => self.0.result().map(Tensor),
        })
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("zarrdirect._await")?.call_method1("result", (this,))?.call_method0("__await__")
    }
}
