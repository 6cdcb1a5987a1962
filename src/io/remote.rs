//! Reading from object stores and HTTP servers.
//!
//! `object_store` finds credentials, signs requests and lists buckets. The responses are read here, since they must go
//! straight into budgeted memory, resume where they broke off, and be right even from a server that ignores `Range`.
//!
//! Each module imports only from those listed before it.

mod secrets;

mod address;
mod failure;
mod headers;
mod redirect;

mod options;
mod policy;
mod profile;

mod client;

mod network;

mod disk_cache;
mod throttle;

mod attempts;
mod config;

mod answer;
mod signer;

mod service;

mod target;

mod object;

mod store;

mod glob;

pub use address::{Address, Provider, is_url, shown};
pub use disk_cache::DiskCache;
pub use glob::{Match, expand};
pub use options::StorageOptions;
pub use store::Remote;

#[cfg(test)]
mod tests;
