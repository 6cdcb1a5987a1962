//! The store and the objects that read through a disk cache.

use std::{
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::Semaphore;

use super::{
    entry::{BLOCK, Entry, ObjectContent},
    folder::DiskCache,
    lock::RangeLock,
};
use crate::{
    error::{Result, bail},
    io::{Caching, FirstRead, Object, OpenHint, Profile, Store, Version, remote::network::Network},
    memory::{Buffer, RegionMut},
    runtime::{PerProcess, blocking, drop_blocking, lock, machine},
};

/// The most entries that are open at once, unless that is more than a quarter of the process's descriptors.
const OPEN_ENTRIES: usize = 1024;

/// After this many hits in a row, the store asks to be read in the small ranges that suit a local disk.
const WARM_HITS: u32 = 32;

/// A claim that another reader holds is looked at again after a pause, which doubles from the first to the longest.
const PAUSES: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(50));

static DESCRIPTORS: PerProcess<Semaphore> = PerProcess::new();

/// A store behind a disk cache.
pub struct CachedStore {
    inner: Arc<dyn Store>,
    cache: Arc<DiskCache>,
    /// How long to wait for another reader's download before making the same one.
    timeout: Duration,
    /// The number of reads since the last miss, up to [`WARM_HITS`].
    hits: Arc<AtomicU32>,
}

struct CachedObject {
    inner: Box<dyn Object>,
    content: ObjectContent,
    entry: DroppedElsewhere<Arc<Entry>>,
    /// The claim of a reader that found nothing kept. Others wait to open the object until its first read is kept.
    first_claim: Mutex<Option<Claim>>,
    timeout: Duration,
    hits: Arc<AtomicU32>,
}

/// The right to download something, which keeps other readers from downloading it too.
type Claim = DroppedElsewhere<Option<RangeLock>>;

/// A value whose destructor may block, and so runs on a blocking thread.
struct DroppedElsewhere<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> DroppedElsewhere<T> {
    fn get(&self) -> &T {
        self.0.as_ref().expect("only dropping takes the value")
    }

    /// Drops the value on this thread, which may block.
    fn drop_here(mut self) {
        self.0 = None;
    }
}

impl<T: Send + 'static> Drop for DroppedElsewhere<T> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(drop_blocking);
    }
}

/// Waits for the claim of [`Entry::try_claim`], and does without it once `timeout` has passed.
async fn claim(entry: &Arc<Entry>, range: Option<Range<u64>>, timeout: Duration) -> Result<Claim> {
    let start = Instant::now();
    let mut pause = PAUSES.0;
    while start.elapsed() < timeout {
        let entry = entry.clone();
        let range = range.clone();
        if let Some(claim) = blocking(move || entry.try_claim(range).map(|lock| DroppedElsewhere(Some(lock)))).await? {
            return Ok(claim);
        }
        Network::sleep(pause).await?;
        pause = PAUSES.1.min(2 * pause);
    }
    Ok(DroppedElsewhere(None))
}

impl CachedStore {
    /// Puts `inner` behind `cache`. A download that another reader has begun is waited for up to `timeout`.
    pub fn new(inner: Arc<dyn Store>, cache: Arc<DiskCache>, timeout: Duration) -> Self {
        Self { inner, cache, timeout, hits: Arc::default() }
    }

    async fn open_object(&self, key: &str, hint: OpenHint) -> Result<Option<Box<dyn Object>>> {
        let descriptors =
            DESCRIPTORS.get_or(|| Semaphore::new((machine::descriptor_limit() / 4).clamp(1, OPEN_ENTRIES)));
        let descriptor = descriptors.acquire().await.expect("the semaphore is never closed");
        let cache = self.cache.clone();
        // A store's key must give the same entry as a reference to the object's whole URL.
        let url = format!("{}/{key}", self.inner.name()).trim_end_matches('/').to_owned();
        let range = match hint.first {
            FirstRead::Range(start, end) if start < end => Some(start..end),
            _ => None,
        };
        let wanted = range.clone();
        let open = move || -> Result<_> {
            let entry = Entry::open(cache, &url, descriptor)?;
            Ok(entry.map(|entry| (entry.header_if_kept(&wanted), DroppedElsewhere(Some(Arc::new(entry))))))
        };
        let Some((mut header, entry)) = blocking(open).await?? else { return self.inner.open(key, hint).await };
        let mut first_claim = None;
        if header.is_none() && !matches!(hint.first, FirstRead::Unknown | FirstRead::Nothing) {
            let claim = claim(entry.get(), range.clone(), self.timeout).await?;
            let entry = entry.get().clone();
            header = blocking(move || entry.header_if_kept(&range)).await?;
            first_claim = header.is_none().then_some(claim);
        }
        let open = async |first| -> Result<_> {
            let object = self.inner.open(key, OpenHint { first, caching: Caching::Always, ..hint }).await?;
            let content = |object: &dyn Object| Some(ObjectContent::new(&object.validator()?, object.len()));
            Ok(object.map(|object| (content(&*object), object)))
        };
        let is_current = |content: &ObjectContent| entry.get().confirm(header, content);
        let hit = match header {
            Some(_) => open(FirstRead::Nothing).await?.filter(|(content, _)| content.as_ref().is_some_and(is_current)),
            None => None,
        };
        let opened = match hit {
            Some(hit) => Some(hit),
            None => open(in_whole_blocks(hint.first)).await?,
        };
        match opened {
            Some((Some(content), inner)) => Ok(Some(Box::new(CachedObject {
                inner,
                content,
                entry,
                first_claim: Mutex::new(first_claim),
                timeout: self.timeout,
                hits: self.hits.clone(),
            }))),
            // The object is absent, or nothing would show that it has changed.
            uncacheable => {
                blocking(move || entry.get().remove()).await?;
                Ok(uncacheable.map(|(_, object)| object))
            }
        }
    }
}

/// Widens a first read to the blocks that will be asked for, so that they come with the opening.
fn in_whole_blocks(first: FirstRead) -> FirstRead {
    match first {
        FirstRead::Prefix(count) => FirstRead::Prefix(count.next_multiple_of(BLOCK)),
        FirstRead::PrefixThenRest(count) => FirstRead::PrefixThenRest(count.next_multiple_of(BLOCK)),
        FirstRead::Suffix(count) => FirstRead::Suffix(count + BLOCK),
        FirstRead::Range(start, end) => {
            FirstRead::Range(start - start % BLOCK, end.checked_next_multiple_of(BLOCK).unwrap_or(end))
        }
        other => other,
    }
}

impl Store for CachedStore {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn profile(&self) -> Profile {
        let Profile { coalescing, whole_frames, .. } = Profile::LOCAL;
        match self.hits.load(Relaxed) {
            WARM_HITS.. => Profile { coalescing, whole_frames, ..self.inner.profile() },
            _ => self.inner.profile(),
        }
    }

    fn open<'a>(&'a self, key: &'a str, hint: OpenHint) -> BoxFuture<'a, Result<Option<Box<dyn Object>>>> {
        self.open_object(key, hint).boxed()
    }

    fn folders<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Option<Vec<String>>>> {
        self.inner.folders(prefix)
    }
}

impl CachedObject {
    fn count_hit(&self) {
        if self.hits.load(Relaxed) < WARM_HITS {
            self.hits.fetch_add(1, Relaxed);
        }
    }

    /// Does [`Entry::read`] on a blocking thread.
    async fn read_kept(&self, offset: u64, mut into: RegionMut) -> Result<(Option<Range<u64>>, RegionMut)> {
        let entry = self.entry.get().clone();
        let content = self.content;
        blocking(move || (entry.read(&content, offset, &mut into), into)).await
    }

    async fn read(&self, offset: u64, into: RegionMut) -> Result<RegionMut> {
        let into = into.truncated(self.len().saturating_sub(offset) as usize);
        if into.is_empty() {
            return Ok(into);
        }
        let (missing, into) = self.read_kept(offset, into).await?;
        let Some(missing) = missing else {
            self.count_hit();
            lock(&self.first_claim).take();
            return Ok(into);
        };
        self.hits.store(0, Relaxed);
        let claim = claim(self.entry.get(), Some(missing.clone()), self.timeout).await?;
        // Whoever had the claim before may have brought the blocks.
        let (front, rest) = into.split_at((missing.start - offset) as usize);
        let (middle, back) = rest.split_at((missing.end - missing.start) as usize);
        let middle = match self.read_kept(missing.start, middle).await? {
            (None, middle) => middle,
            (Some(_), middle) => self.download(missing, middle, claim).await?,
        };
        lock(&self.first_claim).take();
        Ok(front.unsplit(middle).unsplit(back))
    }

    /// Fills `into` with `range` from the slow store, and keeps the blocks around it.
    async fn download(&self, range: Range<u64>, mut into: RegionMut, claim: Claim) -> Result<RegionMut> {
        let blocks = self.content.blocks_around(range.clone());
        if blocks == range {
            return self.download_blocks(range.start, into, claim).await;
        }
        let buffer = Buffer::new((blocks.end - blocks.start) as usize)?.into_region_mut();
        let buffer = self.download_blocks(blocks.start, buffer, claim).await?;
        into.copy_from_slice(&buffer[(range.start - blocks.start) as usize..(range.end - blocks.start) as usize]);
        Ok(into)
    }

    async fn download_blocks(&self, offset: u64, into: RegionMut, claim: Claim) -> Result<RegionMut> {
        let len = into.len();
        let blocks = self.inner.read_into(offset, into).await?;
        if blocks.len() < len {
            bail!(
                Corrupt,
                "it ends at byte {}, but had {} bytes when it was opened",
                offset + blocks.len() as u64,
                self.len()
            );
        }
        let entry = self.entry.get().clone();
        let content = self.content;
        // The read waits for the write, so that a slow disk holds the downloads back instead of filling memory.
        blocking(move || {
            entry.write(&content, offset, &blocks);
            claim.drop_here();
            blocks
        })
        .await
    }
}

impl Object for CachedObject {
    fn len(&self) -> u64 {
        self.content.len
    }

    fn read_into(&self, offset: u64, into: RegionMut) -> BoxFuture<'_, Result<RegionMut>> {
        self.read(offset, into).boxed()
    }

    fn read_cached(&self, offset: u64, into: &mut [u8]) -> bool {
        let is_hit =
            offset + into.len() as u64 <= self.len() && self.entry.get().read_cached(&self.content, offset, into);
        if is_hit {
            self.count_hit();
        }
        is_hit
    }

    fn version(&self) -> Option<Version> {
        self.inner.version()
    }

    fn validator(&self) -> Option<String> {
        self.inner.validator()
    }

    fn etag(&self) -> Option<&str> {
        self.inner.etag()
    }

    fn modified(&self) -> Option<SystemTime> {
        self.inner.modified()
    }

    fn take_surplus(&self) -> u64 {
        self.inner.take_surplus()
    }

    fn has_changed(&self) -> BoxFuture<'_, Result<bool>> {
        self.inner.has_changed()
    }
}
