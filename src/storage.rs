//! The interface between zarrdirect and storage, for reading from a kind of store that is not built in.
//!
//! A [`Store`] opens keys, and an [`Object`] reads ranges of one key's bytes. Each has two required methods. The others
//! are optimisations, such as [`Object::version`], which lets shard indexes be cached. [`check_store`] is the test
//! suite that the built-in stores pass.
//!
//! ```
//! use std::{collections::HashMap, sync::Arc};
//!
//! use zarrdirect::{
//!     Result,
//!     storage::{BoxFuture, MemoryObject, Object, OpenHint, Store, check_store},
//! };
//!
//! struct Map(HashMap<&'static str, &'static [u8]>);
//!
//! impl Store for Map {
//!     fn name(&self) -> &str {
//!         "a map"
//!     }
//!
//!     fn open<'a>(&'a self, key: &'a str, _: OpenHint) -> BoxFuture<'a, Result<Option<Box<dyn Object>>>> {
//!         let object = self.0.get(key).map(|&bytes| Box::new(MemoryObject::new(bytes)) as Box<dyn Object>);
//!         Box::pin(async { Ok(object) })
//!     }
//! }
//!
//! let metadata = r#"{"zarr_format": 2, "shape": [3], "chunks": [3], "dtype": "|u1", "order": "C",
//!                    "fill_value": 0, "compressor": null, "filters": null}"#;
//! let contents = [(".zarray", metadata.as_bytes()), ("0", &[7, 8, 9])];
//! let store: Arc<dyn Store> = Arc::new(Map(contents.into()));
//! check_store(store.clone(), &contents);
//!
//! let array = zarrdirect::OpenOptions::new().device(zarrdirect::Device::Cpu).open(store)?.into_array()?;
//! assert_eq!(array.read(1..3)?.as_slice::<u8>()?, [8, 9]);
//! # Ok::<(), zarrdirect::Error>(())
//! ```
//!
//! A store reports a failure by converting a [`std::io::Error`], whose kind and message are kept.

pub use futures_util::future::BoxFuture;

pub use crate::{
    io::{
        CachedRead, Caching, Extent, Extents, FirstRead, MOST_CACHED_READS, MemoryObject, Object, OpenHint, Profile,
        Store, Version, conformance::check as check_store,
    },
    memory::RegionMut,
    plan::pieces::CoalesceLimits,
};
