//! The CUDA driver, cuFile and nvCOMP, loaded at run time and wrapped in owning types.
//!
//! Any of the libraries may be missing or too old, which gives an error and never a panic. Nothing here runs until a
//! GPU is asked for. Every call makes its device's primary context current and then restores the previous one, so a
//! framework in the same process sees no change.

mod context;
mod cufile;
mod driver;
mod exit;
mod foreign;
mod library;
mod memory;
mod module;
mod nvcomp;
mod queue;
mod stream;

pub use context::Context;
pub use cufile::{CuFile, CuFileHandle, CuFileProperties, Registration};
pub use driver::Driver;
pub use exit::guard_exit;
pub use foreign::CallerStream;
pub use library::add_package_folders;
pub use memory::{Allocation, DeviceMemory, PinnedMemory};
pub use module::{Argument, Function, Module};
pub use nvcomp::Nvcomp;
pub use queue::GuardedStream;
pub use stream::{Event, ForeignStream, Stream};
