//! What the Python package needs beyond the public interface. None of it is supported for other callers.

#[cfg(feature = "cli")]
pub use crate::cli::{Content, Output, run as run_command};
use crate::{Array, DataType, Dataset, Tensor, zarr::document};
pub use crate::{
    cuda::add_package_folders,
    io::remote::shown as shown_url,
    options::parse_size,
    reader::objects::{has_references, list_folders, read_object},
    repack::command as repack_command,
    runtime::{bug, interruptible, is_background, take_warnings, trace::lap as trace_lap, without_fork},
    tensor::{Borrowed, dlpack_device},
    zarr::metadata::DOCUMENTS,
};

/// The stores of other libraries.
pub mod sources {
    pub use crate::{
        io::{
            references::{
                Endpoint,
                icechunk::{Session, SessionNode, describe_session},
                manifests::ManifestsBuilder,
            },
            relay::*,
        },
        reader::sources::{GivenStore, SourceItem},
    };
}

/// Plain bytes between a file and a caller's memory.
pub mod raw {
    pub use crate::{io::Direction, memory::release_idle_pinned, raw::*};
}

/// An array's attributes as text for Python's `json`, which keeps NaN a number.
pub fn array_attributes(array: &Array) -> String {
    document::python_text(&array.joined.metadata.attributes)
}

/// As [`array_attributes`], for a group.
pub fn dataset_attributes(dataset: &Dataset) -> String {
    document::python_text(dataset.attributes())
}

/// Starts a read, into `out` if there is one. A caller that is `waiting` for it lends its thread.
pub fn start_read(
    read: crate::ReadBuilder<'_>,
    out: Option<Borrowed>,
    waiting: bool,
) -> crate::Result<crate::PendingRead> {
    read.start(out, waiting)
}

/// Wakes `waker` when the read is done, which may be at once.
pub fn wake_when_done(read: &crate::PendingRead, waker: std::task::Waker) {
    if read.poll_done(&waker).is_ready() {
        waker.wake();
    }
}

/// NumPy's type string for a type.
pub fn typestr(dtype: DataType) -> String {
    dtype.typestr()
}

/// The type of a NumPy type string, if it is a number in this machine's byte order.
pub fn from_typestr(text: &str) -> Option<DataType> {
    DataType::from_typestr(text).filter(|(_, foreign)| !foreign).map(|(dtype, _)| dtype)
}

/// A copy of a tensor: on its GPU, or else in ordinary host memory.
pub fn copy_tensor(tensor: &Tensor) -> crate::Result<Tensor> {
    tensor.copied()
}

/// A host tensor with a copy of these bytes.
pub fn tensor_from_bytes(bytes: &[u8], shape: Vec<u64>, dtype: DataType) -> crate::Result<Tensor> {
    Tensor::from_bytes(bytes, shape, dtype)
}

/// A loader's state from its JSON.
pub fn parse_loader_state(text: &str) -> crate::Result<crate::LoaderState> {
    crate::LoaderState::from_json(text)
}
