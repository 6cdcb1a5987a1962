//! A Python function that gives the boxes of each epoch.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use zarrdirect::{Boxes, Error, ErrorKind};

use super::options;

/// The function, and the exception that it raised last, which the caller is to get as it is.
pub struct BoxFunction {
    pub function: Py<PyAny>,
    raised: Mutex<Option<PyErr>>,
}

impl BoxFunction {
    pub fn new(function: Bound<'_, PyAny>) -> Self {
        Self { function: function.unbind(), raised: Mutex::default() }
    }

    /// Takes the GIL, and calls the function.
    pub fn call(&self, epoch: u64) -> zarrdirect::Result<Boxes> {
        Python::attach(|py| {
            self.function.bind(py).call1((epoch,)).and_then(|table| options::boxes(&table)).map_err(|raised| {
                let error = Error::new(ErrorKind::InvalidArgument, format!("the function of boxes failed: {raised}"));
                let _earlier = self.raised.lock().unwrap_or_else(PoisonError::into_inner).replace(raised);
                error
            })
        })
    }

    /// The function's own exception if that is what caused `error`, and otherwise `error`.
    pub fn cause_of(&self, error: PyErr) -> PyErr {
        let raised = self.raised.lock().unwrap_or_else(PoisonError::into_inner).take();
        raised.unwrap_or(error)
    }
}
