//! What every kind of storage offers.

use std::{ops::Range, sync::Arc, time::SystemTime};

use futures_util::future::BoxFuture;

use crate::{error::Result, memory::Region, plan::pieces::CoalesceLimits};

/// Objects under `/`-separated keys. No method blocks its thread.
pub trait Store: Send + Sync {
    /// The path or URL, fit for a message.
    fn name(&self) -> &str;

    fn profile(&self) -> Profile;

    /// The object under `key`, or `None` if it is truly absent. Any other failure is an error.
    fn open<'a>(&'a self, key: &'a str, hint: OpenHint) -> BoxFuture<'a, Result<Option<Box<dyn Object>>>>;

    /// The object under `key` as it was when last opened, where opening is slow and that is remembered. It may have
    /// changed since: a read then fails, and nothing known of it may be used until a read or [`Object::confirm`] holds.
    fn recall(&self, _key: &str) -> Option<Box<dyn Object>> {
        None
    }

    /// Gives access to where the keys lie in larger objects, if they do. Chunks that are neighbours then share a read.
    fn extents(&self) -> Option<&dyn Extents> {
        None
    }

    /// The names of the folders directly under `prefix`, which is empty or ends in `/`; or `None` if this store cannot
    /// list.
    fn folders<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Option<Vec<String>>>>;
}

/// Where the bytes of a key are.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Extent {
    /// Names the object that holds them. Two keys have the same container only if one opening serves both.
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

/// One version of a stored object.
pub trait Object: Send + Sync {
    fn len(&self) -> u64;

    /// Differs between any two contents of one key, or is `None` where that cannot be promised.
    fn version(&self) -> Option<Version>;

    /// When a remote object was last written, to the second and on its server's clock, if the server says.
    fn modified(&self) -> Option<SystemTime> {
        None
    }

    /// How many bytes have arrived since the last call that no read asked for, as from a server that ignores `Range`.
    fn take_surplus(&self) -> u64 {
        0
    }

    /// Fills `into` from `offset` if that needs no waiting, and says whether it did.
    fn read_cached(&self, offset: u64, into: &mut [u8]) -> bool;

    /// As [`Self::read_cached`], for each of at most [`MOST_CACHED_READS`].
    fn read_each_cached(&self, reads: &mut [CachedRead]) {
        reads.iter_mut().for_each(|read| read.is_done = self.read_cached(read.offset, read.into));
    }

    /// The local file that the object is, if it is one.
    fn file(&self) -> Option<&Arc<std::fs::File>> {
        None
    }

    /// What the offset, address and length given to [`Self::read_into`] must be multiples of.
    fn alignment(&self) -> usize {
        1
    }

    /// Reads from `offset` until `into` is full or the object ends, and gives the count. If the future is dropped,
    /// the region is kept until nothing can write to it any more.
    fn read_into(&self, offset: u64, into: Region) -> BoxFuture<'_, Result<usize>>;

    /// Whether the object was written to since it was opened, so that its reads may not belong together.
    fn has_changed(&self) -> BoxFuture<'_, Result<bool>>;

    /// The same content for one group of reads, if [`Self::has_changed`] can judge those only from a record of them.
    fn recording_reads(&self) -> Option<Box<dyn Object>> {
        None
    }

    /// Whether a recalled object is still the same. It finds out by starting `reads`, which are about to be made.
    fn confirm(&self, _reads: Vec<Range<u64>>) -> BoxFuture<'_, Result<bool>> {
        Box::pin(async { Ok(!self.has_changed().await?) })
    }
}

pub const MOST_CACHED_READS: usize = 64;

/// Bytes to take from `offset` on, if that needs no waiting.
pub struct CachedRead<'a> {
    pub offset: u64,
    pub into: &'a mut [u8],
    pub is_done: bool,
}

/// A digest of whatever identifies an object's content: a file's inode, size and times, or an ETag.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Version(u64);

impl Version {
    pub fn of(identity: impl std::hash::Hash) -> Self {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        Self(BuildHasherDefault::<DefaultHasher>::default().hash_one(identity))
    }
}

/// How an object is about to be used.
#[derive(Debug, Clone, Copy, Default)]
pub struct OpenHint {
    pub first: FirstRead,
    pub caching: Caching,
    /// The longest that the object may be, if that is known. An answer without a length is given up there.
    pub most_bytes: Option<u64>,
}

/// When a file that the page cache lacks is read through that cache. Reading past it is faster and takes less than
/// half the CPU time, but leaves the next read cold too.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Caching {
    #[default]
    Always,
    /// From its second reading on, by any process. A single pass over a data set then evicts nothing.
    WhenReused,
    Never,
}

/// The read that follows the opening, which a store with slow requests makes at the same time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum FirstRead {
    #[default]
    Whole,
    Prefix(u64),
    /// A prefix, and then most of what follows it.
    PrefixThenRest(u64),
    Suffix(u64),
    Unknown,
}

/// How a kind of storage likes to be read.
#[derive(Debug, Clone, Copy)]
pub struct Profile {
    pub coalescing: CoalesceLimits,
    /// A Blosc frame of up to this size is read whole, since fetching its table first would cost more.
    pub whole_frames: u64,
    /// Whether each request is so slow that consolidated metadata is preferred to each node's own.
    pub remote: bool,
}

impl Profile {
    /// A system call costs about as much as copying a page, and a span should stay in a core's L2 cache.
    pub const LOCAL: Self =
        Self { coalescing: CoalesceLimits { gap: 4096, longest: 256 << 10 }, whole_frames: 256 << 10, remote: false };
}
