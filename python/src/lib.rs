//! The extension module of the Python package. It converts arguments and results; the logic is in `zarrdirect`.

mod arguments;
mod array;
mod buffers;
mod calls;
mod cuda;
mod dataset;
mod exchange;
mod future;
mod loader;
mod open;
mod raw;
mod recipe;
mod relay;
mod repack;
mod selection;
mod sources;
mod statistics;
mod tensor;
mod trace;

use pyo3::prelude::*;

/// Runs the `zarrdirect` command, and gives its exit status.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| zarrdirect::internal::run_command(arguments))
}

/// A URL without what may hold credentials.
#[pyfunction]
fn shown_url(url: &str) -> String {
    zarrdirect::internal::shown_url(url)
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // NVIDIA's wheels lie beside this package. Python puts any kind of object on its path.
    let folders = module.py().import("sys")?.getattr("path")?.try_iter()?;
    zarrdirect::internal::add_package_folders(
        folders.filter_map(|folder| folder.ok()?.extract().ok()).collect::<Vec<_>>(),
    );
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("DOCUMENTS", zarrdirect::internal::DOCUMENTS)?;
    module.add_class::<array::Array>()?;
    module.add_class::<dataset::Dataset>()?;
    module.add_class::<future::Future>()?;
    module.add_class::<future::Wakeups>()?;
    module.add_class::<loader::Batches>()?;
    module.add_class::<loader::Loader>()?;
    module.add_class::<statistics::Statistics>()?;
    module.add_class::<tensor::Tensor>()?;
    module.add_class::<trace::Trace>()?;
    module.add_function(wrap_pyfunction!(trace::trace_lap, module)?)?;
    module.add_function(wrap_pyfunction!(open::open, module)?)?;
    module.add_function(wrap_pyfunction!(tensor::restore_tensor, module)?)?;
    module.add_function(wrap_pyfunction!(tensor::address, module)?)?;
    module.add_function(wrap_pyfunction!(cuda::pass_fence, module)?)?;
    module.add_function(wrap_pyfunction!(shown_url, module)?)?;
    module.add_function(wrap_pyfunction!(sources::describe_session, module)?)?;
    relay::register(module)?;
    module.add_function(wrap_pyfunction!(repack::repack, module)?)?;
    module.add_function(wrap_pyfunction!(repack::repack_command, module)?)?;
    raw::register(module)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}
