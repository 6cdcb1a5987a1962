//! Stores whose chunks lie in other objects: kerchunk reference sets, Icechunk repositories and VirtualiZarr manifests.
//!
//! Each format is an `Index`, which answers a key with a `Reference`: bytes that it
//! holds itself, or a range of an object. One `ReferenceStore` serves any index. It opens those objects through the
//! ordinary local and remote stores, and so has their credentials, retries, disk cache and fork safety.
//!
//! A reference is untrusted input. [`Access`] and `Scope` decide which objects it may name, and which
//! credentials a request for one carries.

mod index;
mod lazy;
mod place;
mod table;

mod access;
mod scope;
mod store;

pub mod icechunk;
pub mod kerchunk;
pub mod manifests;

pub use access::{Access, Endpoint};

#[cfg(test)]
mod tests;
