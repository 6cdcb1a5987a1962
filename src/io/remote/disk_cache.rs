//! The disk cache: an adapter that keeps what a slow store sends in a local folder, which a machine's processes share.
//!
//! Each stored object has one file, an [`entry`]. An object is fetched and kept in aligned blocks, so a later read hits
//! whatever its own range is. Every opening asks the slow store for the object's validator, which moves no body, and an
//! entry serves only the content that it was filled from.
//!
//! Correctness rests on checksums alone: whatever is cut, torn or damaged fails its checksum and is fetched again. File
//! locks, which die with their process, only keep the [`folder`] within its size and spare duplicate downloads. No
//! lock is waited for without a limit, so a stopped process cannot hang the others.

mod lock;

mod folder;

mod entry;

mod store;

pub use folder::DiskCache;
pub use store::CachedStore;

#[cfg(test)]
mod tests;
