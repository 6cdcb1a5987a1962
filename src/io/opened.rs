//! An open object together with its store and key, which every error and timeout then names.

use std::{
    ops::{Deref, Range},
    sync::Arc,
    time::SystemTime,
};

use super::{CachedRead, Object, OpenHint, Store, Version};
use crate::{
    error::{Error, Result, error},
    memory::{Buffer, Region, RegionMut, staging_mut},
    runtime::named_wait,
};

pub struct Opened {
    store: Arc<dyn Store>,
    key: String,
    object: Box<dyn Object>,
    on_surplus: Option<Box<dyn Fn(u64) + Send + Sync>>,
}

/// Bytes that were read, and that nothing writes to any more.
#[derive(Clone)]
pub struct Bytes {
    region: Region,
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the read is over, and the region is reached only through this type.
        unsafe { self.region.bytes() }
    }
}

impl Opened {
    /// Opens the object under `key`, or returns `None` if it is certainly absent.
    pub async fn new(store: &Arc<dyn Store>, key: String, hint: OpenHint) -> Result<Option<Self>> {
        let object = named_wait(store.name(), &key, "it to open", store.open(&key, hint)).await;
        let object = object.map_err(|error| error.at(store.name(), &key))?;
        Ok(object.map(|object| Self { store: store.clone(), key, object, on_surplus: None }))
    }

    /// Opens `range` of the object that holds `key`, in a store that has [`Store::extents`].
    pub async fn extent(store: &Arc<dyn Store>, key: String, range: Range<u64>, hint: OpenHint) -> Result<Self> {
        let extents = store.extents().expect("only a store with extents gives a range");
        let object = named_wait(store.name(), &key, "it to open", extents.open_extent(&key, range, hint)).await;
        let object = object.map_err(|error| error.at(store.name(), &key))?;
        Ok(Self { store: store.clone(), key, object, on_surplus: None })
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    /// See [`Store::recall`].
    pub fn recall(store: &Arc<dyn Store>, key: String) -> Option<Self> {
        Some(Self { object: store.recall(&key)?, store: store.clone(), key, on_surplus: None })
    }

    /// See [`Object::recording_reads`].
    pub fn recording_reads(&self) -> Option<Self> {
        let object = self.object.recording_reads()?;
        Some(Self { store: self.store.clone(), key: self.key.clone(), object, on_surplus: None })
    }

    /// Calls `report` with each count of [`Object::take_surplus`], starting with that of the opening.
    pub fn reporting_surplus(self, report: impl Fn(u64) + Send + Sync + 'static) -> Self {
        let opened = Self { on_surplus: Some(Box::new(report)), ..self };
        opened.report_surplus();
        opened
    }

    fn report_surplus(&self) {
        self.on_surplus.iter().for_each(|report| report(self.object.take_surplus()));
    }

    /// See [`Object::take_surplus`].
    pub fn take_surplus(&self) -> u64 {
        self.object.take_surplus()
    }

    /// Returns whether the object's store has a remote [`Profile`](super::Profile).
    pub fn is_remote(&self) -> bool {
        self.store.profile().remote
    }

    /// See [`Object::validator`].
    pub fn validator(&self) -> Option<String> {
        self.object.validator()
    }

    /// See [`Object::etag`].
    pub fn etag(&self) -> Option<&str> {
        self.object.etag()
    }

    /// See [`Object::modified`].
    pub fn modified(&self) -> Option<SystemTime> {
        self.object.modified()
    }

    /// See [`Object::confirm`].
    pub async fn confirm(&self, reads: Vec<Range<u64>>) -> Result<bool> {
        self.named_wait("a read", self.object.confirm(reads)).await.map_err(|error| self.with_location(error))
    }

    pub fn len(&self) -> u64 {
        self.object.len()
    }

    pub fn version(&self) -> Option<Version> {
        self.object.version()
    }

    /// Adds this object's store and key to an error.
    pub fn with_location(&self, error: Error) -> Error {
        error.at(self.store.name(), &self.key)
    }

    /// See [`Object::file`].
    pub fn file(&self) -> Option<&Arc<std::fs::File>> {
        self.object.file()
    }

    /// Awaits `future`. If the job times out meanwhile, its error names this object and `what` it waited for.
    pub async fn named_wait<T>(&self, what: &'static str, future: impl Future<Output = T>) -> T {
        named_wait(self.store.name(), &self.key, what, future).await
    }

    /// See [`Object::read_cached`].
    #[inline]
    pub fn read_cached(&self, offset: u64, into: &mut [u8]) -> bool {
        self.object.read_cached(offset, into)
    }

    /// See [`Object::read_each_cached`].
    pub fn read_each_cached(&self, reads: &mut [CachedRead]) {
        self.object.read_each_cached(reads);
    }

    /// Returns the smallest range around `range` that meets the object's alignment.
    pub fn aligned(&self, range: &Range<u64>) -> Range<u64> {
        let alignment = self.object.alignment() as u64;
        range.start - range.start % alignment..range.end.next_multiple_of(alignment)
    }

    /// Reads [`Self::aligned`] of `range` into page-aligned memory of that size, and returns the part that was filled.
    /// It is an error unless all of `range` arrives.
    pub async fn read_into(&self, range: &Range<u64>, into: RegionMut) -> Result<RegionMut> {
        let start = self.aligned(range).start;
        let address = into.as_ptr().addr();
        let filled = self.named_wait("a read", self.object.read_into(start, into)).await;
        self.report_surplus();
        let filled = filled.map_err(|error| self.with_location(error))?;
        // Callers that share the memory with a GPU or a tensor rely on this to know that the store has let go of it.
        assert_eq!(filled.as_ptr().addr(), address, "{} returned the memory of another read", self.store.name());
        match start + filled.len() as u64 {
            end if end >= range.end => Ok(filled),
            end => Err(self.with_location(error!(
                Corrupt,
                "it ends at byte {end}, but had {} bytes when it was opened",
                self.len()
            ))),
        }
    }

    /// Reads all of `range`, which lies within the object.
    pub async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let aligned = self.aligned(&range);
        let len = (aligned.end - aligned.start) as usize;
        let is_direct = self.object.alignment() > 1;
        let memory = if is_direct { staging_mut(len) } else { Buffer::new(len).map(Buffer::into_region_mut) };
        let mut memory = memory.map_err(|error| self.with_location(error))?;
        let wanted = (range.start - aligned.start) as usize..(range.end - aligned.start) as usize;
        if !range.is_empty() && !self.read_cached(range.start, &mut memory[wanted.clone()]) {
            memory = self.read_into(&range, memory).await?;
        }
        Ok(Bytes { region: memory.into_shared().slice(wanted) })
    }

    /// See [`Object::prefers_batches`].
    pub fn prefers_batches(&self) -> bool {
        self.object.prefers_batches()
    }

    /// Reads the first few of `ranges`, or all, and returns how many with their bytes in a row. See [`Object::read_batch`].
    pub async fn read_batch(&self, ranges: Vec<Range<u64>>) -> Result<(usize, RegionMut)> {
        let len = ranges.iter().map(|range| (range.end - range.start) as usize).sum();
        let read = async { self.object.read_batch(ranges, Buffer::new(len)?.into_region_mut()).await };
        self.named_wait("a read", read).await.map_err(|error| self.with_location(error))
    }

    /// Fails if the object was written to since it was opened.
    pub async fn check_unchanged(&self) -> Result<()> {
        let has_changed = self.named_wait("its status", self.object.has_changed()).await;
        self.report_surplus();
        match has_changed {
            Ok(false) => Ok(()),
            Ok(true) => Err(self.with_location(error!(Io, "it was written to while it was being read"))),
            Err(error) => Err(self.with_location(error)),
        }
    }
}
