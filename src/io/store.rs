//! The traits that every kind of storage implements, and the hints and preferences that go with them.

use std::{fs::File, ops::Range, sync::Arc, time::SystemTime};

use futures_util::future::BoxFuture;

use crate::{error::Result, memory::RegionMut, plan::pieces::CoalesceLimits};

/// A collection of objects under `/`-separated keys, such as a folder, a zip archive or a bucket.
///
/// The methods and their futures run on the threads that decode, so they must never block. Work that may wait belongs
/// on a thread or a runtime of the store's own, whose result the future awaits. A future may be dropped at any time.
pub trait Store: Send + Sync {
    /// Returns the path or URL that messages show. It must hold no credential.
    fn name(&self) -> &str;

    /// Returns how the store is best read.
    fn profile(&self) -> Profile {
        Profile::LOCAL
    }

    /// Opens the object under `key`. The result is `None` only if the object is certainly absent, since an absent
    /// chunk reads as the fill value. Any other failure is an error.
    fn open<'a>(&'a self, key: &'a str, hint: OpenHint) -> BoxFuture<'a, Result<Option<Box<dyn Object>>>>;

    /// Returns the object under `key` as it was when it was last opened, if the store remembers that.
    ///
    /// The object may have changed since, and a read of it then fails. So its length and version may be relied on only
    /// after a read or [`Object::confirm`] has succeeded.
    fn recall(&self, _key: &str) -> Option<Box<dyn Object>> {
        None
    }

    /// Gives access to where the keys lie in larger objects, if they do. Chunks that are neighbours then share a read.
    fn extents(&self) -> Option<&dyn Extents> {
        None
    }

    /// Lists the names of the folders directly under `prefix`, which is empty or ends in `/`.
    ///
    /// The result is `None` if the store cannot list. A group's members then come from its consolidated metadata.
    fn folders<'a>(&'a self, _prefix: &'a str) -> BoxFuture<'a, Result<Option<Vec<String>>>> {
        Box::pin(async { Ok(None) })
    }
}

/// The place of a key's bytes within a larger object.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Extent {
    /// The name of the larger object. Two keys have the same container only if one opening serves both.
    pub container: Arc<str>,
    /// The bytes of the container that are the key's.
    pub range: Range<u64>,
}

/// A store whose keys may be ranges of larger objects, such as a kerchunk reference set or an Icechunk repository.
pub trait Extents: Send + Sync {
    /// Looks up where the bytes of `key` are, without opening their container. A key that gives `None`, such as an
    /// absent or an inline one, is opened by [`Store::open`].
    fn extent<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<Extent>>>;

    /// Opens `range` of the container of `key`, as [`Store::open`] would if that were the key's own
    /// range. The range covers the key and its neighbours, and the object's version does not depend on it.
    fn open_extent<'a>(
        &'a self,
        key: &'a str,
        range: Range<u64>,
        hint: OpenHint,
    ) -> BoxFuture<'a, Result<Box<dyn Object>>>;
}

/// One version of a stored object, open for reading. As with a [`Store`], no method may block.
#[allow(clippy::len_without_is_empty, reason = "it is the length of a file, as in `std::fs::Metadata`")]
pub trait Object: Send + Sync {
    /// Returns the object's length in bytes.
    fn len(&self) -> u64;

    /// Reads from `offset` until `into` is full or the object ends, and returns the part of `into` that was filled.
    fn read_into(&self, offset: u64, into: RegionMut) -> BoxFuture<'_, Result<RegionMut>>;

    /// Returns a value that differs between any two contents of one key, or `None` if that cannot be promised. Shard
    /// indexes and decoded chunks are cached only for an object that has a version.
    fn version(&self) -> Option<Version> {
        None
    }

    /// Returns text that identifies this content of this object in every process and at any later time, such as a URL
    /// with a strong ETag. The disk cache keeps only objects that have a validator, and stores only its digest.
    fn validator(&self) -> Option<String> {
        None
    }

    /// Returns a remote object's ETag as its server sent it, with the quotes.
    fn etag(&self) -> Option<&str> {
        None
    }

    /// Returns when the object was last written, if that is known. A server gives whole seconds, by its own clock.
    fn modified(&self) -> Option<SystemTime> {
        None
    }

    /// Returns how many bytes have arrived since the last call although no read asked for them, as they do from a
    /// server that ignores `Range`.
    fn take_surplus(&self) -> u64 {
        0
    }

    /// Fills `into` from `offset` if that needs no waiting, and returns whether it did.
    fn read_cached(&self, _offset: u64, _into: &mut [u8]) -> bool {
        false
    }

    /// Does [`Self::read_cached`] for each of at most [`MOST_CACHED_READS`] reads, possibly in one system call.
    fn read_each_cached(&self, reads: &mut [CachedRead]) {
        reads.iter_mut().for_each(|read| read.is_done = self.read_cached(read.offset, read.into));
    }

    /// Returns whether small reads should go through [`Self::read_batch`], because the bytes are probably in memory
    /// although [`Self::read_cached`] cannot tell. That is the case on overlayfs.
    fn prefers_batches(&self) -> bool {
        false
    }

    /// Reads `ranges` one after another into consecutive parts of `into`, and returns how many it read, with `into`.
    /// It stops early if storage proves slow or fails, and the other ranges are then read by [`Self::read_into`].
    fn read_batch(&self, _ranges: Vec<Range<u64>>, into: RegionMut) -> BoxFuture<'_, Result<(usize, RegionMut)>> {
        Box::pin(async { Ok((0, into)) })
    }

    /// Returns the local file that holds exactly this object, which cuFile can then read straight into a GPU.
    fn file(&self) -> Option<&Arc<File>> {
        None
    }

    /// Returns the number, at most 4096, that the offset, address and length of each [`Self::read_into`] must be
    /// multiples of.
    fn alignment(&self) -> usize {
        1
    }

    /// Checks whether the object was written to since it was opened, so that its reads may mix two contents.
    fn has_changed(&self) -> BoxFuture<'_, Result<bool>> {
        Box::pin(async { Ok(false) })
    }

    /// Returns a second handle that records its reads, if [`Self::has_changed`] needs such a record to judge them.
    fn recording_reads(&self) -> Option<Box<dyn Object>> {
        None
    }

    /// Checks that an object from [`Store::recall`] is still the same. The caller is about to make `reads`, so a store
    /// may find out by starting those.
    fn confirm(&self, _reads: Vec<Range<u64>>) -> BoxFuture<'_, Result<bool>> {
        Box::pin(async { Ok(!self.has_changed().await?) })
    }
}

/// The most reads that one call of [`Object::read_each_cached`] is given.
pub const MOST_CACHED_READS: usize = 64;

/// One of the reads of [`Object::read_each_cached`].
pub struct CachedRead<'a> {
    /// The position in the object of the first byte.
    pub offset: u64,
    /// The memory to fill.
    pub into: &'a mut [u8],
    /// Whether all of `into` was filled.
    pub is_done: bool,
}

/// A digest of whatever identifies an object's content, such as a file's inode, size and times, or an ETag. It is
/// comparable only within one process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Version(u64);

impl Version {
    /// Returns the digest of `identity`.
    pub fn of(identity: impl std::hash::Hash) -> Self {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        Self(BuildHasherDefault::<DefaultHasher>::default().hash_one(identity))
    }
}

/// How an object is about to be used. A store may ignore all of it.
#[derive(Debug, Clone, Copy, Default)]
pub struct OpenHint {
    /// The read that will follow the opening.
    pub first: FirstRead,
    /// Whether a local file should go through the page cache.
    pub caching: Caching,
    /// The greatest length that the object may have, if that is known. A download of unknown length stops there.
    pub most_bytes: Option<u64>,
    /// Whether the reader can do without the object's length, since the first read says where all else is, as a
    /// shard's index does. A store for which the length is dear may then give a larger one, and serve the first read
    /// of a suffix at the end of that.
    pub needs_no_len: bool,
}

/// When a file that the page cache lacks is read through that cache. Bypassing the cache is faster and takes less than
/// half the CPU time, but leaves the file cold for the next read too.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Caching {
    /// Every read goes through the page cache.
    #[default]
    Always,
    /// The file is cached from its second reading on, by any process. A single pass over a data set evicts nothing.
    WhenReused,
    /// A cold file always bypasses the page cache.
    Never,
}

/// The read that follows an opening. A store with slow requests makes both in one request.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum FirstRead {
    /// The whole object will be read.
    #[default]
    Whole,
    /// This many bytes will be read from the start.
    Prefix(u64),
    /// This many bytes will be read from the start, and then most of the rest.
    PrefixThenRest(u64),
    /// This many bytes will be read from the end.
    Suffix(u64),
    /// The bytes from the first offset up to the second will be read.
    Range(u64, u64),
    /// Some part will be read, but it is not known which.
    Unknown,
    /// Probably no byte will be read: the caller wants the object's length and version.
    Nothing,
}

/// How a kind of storage is best read.
#[derive(Debug, Clone, Copy)]
pub struct Profile {
    /// When two nearby ranges are read as one.
    pub coalescing: CoalesceLimits,
    /// A Blosc frame of up to this size is read whole, since fetching its table of blocks first would cost more.
    pub whole_frames: u64,
    /// Whether a read may take milliseconds. Many reads are then kept in flight, and every shard index is cached.
    pub high_latency: bool,
    /// Whether a group's consolidated metadata is used instead of each member's own document.
    pub prefers_consolidated: bool,
    /// Whether each opening is a request to a server. Objects are then recalled where possible, and an array's metadata
    /// is checked again only when a chunk suggests that it has changed.
    pub remote: bool,
}

impl Profile {
    /// The profile of a local disk or of memory. A system call costs about as much as copying a page, and a coalesced
    /// read should stay in a core's L2 cache.
    pub const LOCAL: Self = Self {
        coalescing: CoalesceLimits { gap: 4096, longest: 256 << 10 },
        whole_frames: 256 << 10,
        high_latency: false,
        prefers_consolidated: false,
        remote: false,
    };

    /// The profile of an object store or a web server. A request costs about as much CPU time as receiving the gap
    /// does, and takes longer than receiving the whole frame.
    pub const REMOTE: Self = Self {
        coalescing: CoalesceLimits { gap: 64 << 10, longest: 8 << 20 },
        whole_frames: 1 << 20,
        high_latency: true,
        prefers_consolidated: true,
        remote: true,
    };
}
