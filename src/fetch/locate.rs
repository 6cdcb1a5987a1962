//! Opens one stored object, reads its shard indexes and Blosc tables, and finds its pieces.

use std::{ops::Range, sync::Arc, time::Instant};

use futures_util::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture, stream};

use super::{LocalStats, Opening, ReadContext, Source, context::RangeKey};
use crate::{
    Missing,
    error::{Error, Result, bail, error},
    io::{Bytes, Caching, FirstRead, OpenHint, Opened},
    limits,
    plan::{
        ObjectRead, Plan, Unit, granularity,
        pieces::{Cutter, Piece, coalesce},
    },
    zarr::{
        blosc::{Frame, Header},
        shard::ShardIndex,
    },
};

/// The length of the first read of a Blosc frame, which holds the table of up to a thousand blocks.
const FRAME_HEAD: u64 = 4096;

/// A read that takes this many bytes from one object is a bulk read, and may bypass the page cache.
const BULK_BYTES: usize = 1 << 20;

/// All of a chunk is requested before its blocks are known, if at most one part in this many is unwanted.
const UNWANTED_SHARE: usize = 8;

/// The most Blosc tables of one shard that are fetched at once.
const FRAMES_AT_ONCE: usize = 64;

/// A shard index above this size waits for the memory budget. Smaller ones are bounded by the number of objects under
/// way.
const SMALL_INDEX: u64 = 64 << 10;

/// An opened object, with the pieces that a plan needs from it. This is what `fetch` hands to an executor.
pub struct ObjectPieces {
    pub source: Arc<Source>,
    pub plan: Arc<Plan>,
    opening: Opening,
    /// The opened object. It is `None` if the object is absent, and then there are no pieces.
    pub opened: Option<Opened>,
    /// The pieces to read. Those of one chunk are next to each other in the list.
    pub pieces: Vec<Piece>,
    /// The indices of the plan's chunks that are absent, and so read as the fill value.
    pub absent: Vec<usize>,
}

/// The pieces and the absent chunks that have been found so far.
#[derive(Default)]
struct FoundPieces {
    pieces: Vec<Piece>,
    absent: Vec<usize>,
    /// The chunks to cut into blocks once their Blosc tables have been read, each with its stored bytes.
    frames: Vec<(usize, Range<u64>)>,
}

impl ObjectPieces {
    /// Opens an object and reads its indexes. A Blosc frame of up to `whole_frames` bytes becomes one piece.
    pub async fn open(
        context: &ReadContext,
        source: Arc<Source>,
        plan: Arc<Plan>,
        opening: Opening,
        whole_frames: u64,
    ) -> Result<Self> {
        let mut object = Self { source, plan, opening, opened: None, pieces: Vec::new(), absent: Vec::new() };
        let found = match object.find_as_recalled(context, whole_frames).await? {
            Some(found) => found,
            None => {
                let opened = object.open_in_store(context, whole_frames).await?;
                object.source.guard.iter().for_each(|guard| guard.note_object(opened.as_ref()));
                object.opened = opened.map(|opened| object.counting_surplus(opened));
                object.find(context, whole_frames).await?
            }
        };
        object.source.counters.add(LocalStats { chunks_absent: found.absent.len() as u64, ..LocalStats::default() });
        Ok(Self { pieces: found.pieces, absent: found.absent, ..object })
    }

    /// The plan's entry for the object whose key was opened.
    pub fn object(&self) -> &ObjectRead {
        &self.plan.objects[self.opening.object]
    }

    /// The number, within its array, of the object that holds one of the plan's chunks.
    pub fn object_number(&self, chunk: usize) -> u64 {
        self.plan.chunks[chunk].address.object
    }

    /// The same object without its descriptor or its pieces, for work that outlasts the reading.
    pub fn closed(&self) -> Self {
        let source = self.source.clone();
        let plan = self.plan.clone();
        Self { source, plan, opening: self.opening.clone(), opened: None, pieces: Vec::new(), absent: Vec::new() }
    }

    /// The cutter for one of the plan's chunks.
    pub fn cutter(&self, chunk: usize) -> Cutter<'_> {
        Cutter { plan: &self.plan, chunk, size: self.source.layout.element.dtype.size() }
    }

    /// The object that the pieces are in.
    pub fn stored(&self) -> &Opened {
        self.opened.as_ref().expect("an absent object has no pieces")
    }

    /// Names one of the plan's chunks in an error.
    #[cold]
    pub fn with_location(&self, chunk: usize, error: Error) -> Error {
        let Source { layout, location, .. } = &*self.source;
        let error = if layout.shards.is_empty() {
            error
        } else {
            error.within(format_args!("inner chunk {}", self.plan.chunks[chunk].address.inner))
        };
        match &self.opened {
            Some(opened) if self.opening.neighbours.is_none() => opened.with_location(error),
            _ => error.at(location.store.name(), &self.source.key(self.object_number(chunk))),
        }
    }

    /// The key of a piece in the cache of decoded pieces, if the object has a version to tell its contents apart by.
    pub fn cache_key(&self, piece: &Piece) -> Option<RangeKey> {
        self.range_key(piece.chunk as usize, &piece.stored)
    }

    /// The cache key of `stored` bytes that belong to a chunk. It is the same whichever neighbours share the opening.
    fn range_key(&self, chunk: usize, stored: &Range<u64>) -> Option<RangeKey> {
        let key_start = self.opening.key_start(chunk);
        Some(RangeKey {
            source: self.source.id,
            object: self.object_number(chunk),
            version: self.stored().version()?,
            start: stored.start - key_start,
            end: stored.end - key_start,
        })
    }

    /// Reads part of the object, and counts the read.
    pub async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let start = Instant::now();
        let mut stats = LocalStats::default();
        let bytes = self.stored().read(range).await?;
        stats.count_read(bytes.len(), start);
        self.source.counters.add(stats);
        Ok(bytes)
    }

    /// Makes the statistics include bytes that a server sends unasked, as one does that ignores ranges.
    fn counting_surplus(&self, opened: Opened) -> Opened {
        if !self.source.location.store.profile().remote {
            return opened;
        }
        let counters = self.source.counters.clone();
        opened.reporting_surplus(move |bytes_read| counters.add(LocalStats { bytes_read, ..LocalStats::default() }))
    }

    /// Reads the object's indexes and tables, unless they are cached, and finds its pieces.
    async fn find(&self, context: &ReadContext, whole_frames: u64) -> Result<FoundPieces> {
        let mut found = FoundPieces::default();
        let chunks = self.object().chunks.clone();
        match (&self.opened, &self.opening.neighbours) {
            (None, _) => self.add_pieces(chunks, None, whole_frames, &mut found)?,
            (Some(opened), None) => self.descend(context, chunks, 0..opened.len(), 0, whole_frames, &mut found).await?,
            (Some(_), Some(neighbours)) => {
                for (chunk, stored) in &neighbours.chunks {
                    self.add_pieces(*chunk..chunk + 1, Some(stored.clone()), whole_frames, &mut found)?;
                }
            }
        }
        if !found.frames.is_empty() {
            let fetch = |(chunk, stored): (usize, Range<u64>)| {
                self.read_frame_table(context, chunk, stored.clone())
                    .map(move |frame| frame.map(|frame| (chunk, stored.start, frame)))
            };
            let frames = stream::iter(std::mem::take(&mut found.frames)).map(fetch).buffered(FRAMES_AT_ONCE);
            for (chunk, start, frame) in frames.try_collect::<Vec<_>>().await? {
                self.cutter(chunk).blosc(&frame, start, &mut found.pieces);
            }
        }
        Ok(found)
    }

    /// Finds the pieces of a remote object as it was last seen, and starts their reads. It returns the pieces only if
    /// the answers show that the object is unchanged. So a cached index costs no request, and is never used stale.
    async fn find_as_recalled(&mut self, context: &ReadContext, whole_frames: u64) -> Result<Option<FoundPieces>> {
        let store = &self.source.location.store;
        let profile = store.profile();
        if profile.remote && self.opening.neighbours.is_none() {
            let recalled = Opened::recall(store, self.source.key(self.object().object));
            self.opened = recalled.map(|opened| self.counting_surplus(opened));
        }
        let Some(opened) = &self.opened else { return Ok(None) };
        let found = self.find(context, whole_frames).await;
        let is_decoded = |piece: &&Piece| {
            context.decoded.as_ref().zip(self.cache_key(piece)).is_some_and(|(cache, key)| cache.get(&key).is_some())
        };
        let mut unread: Vec<_> =
            found.iter().flat_map(|found| &found.pieces).filter(|piece| !is_decoded(piece)).cloned().collect();
        let reads = coalesce(&mut unread, profile.coalescing).into_iter().map(|read| read.stored).collect();
        if opened.confirm(reads).await? { found.map(Some) } else { Ok(None) }
    }

    /// Opens the object, and tells the store which bytes will be read first so that it can fetch them at the same time.
    async fn open_in_store(&self, context: &ReadContext, whole_frames: u64) -> Result<Option<Opened>> {
        let Source { layout, location, outgrows_cache, .. } = &*self.source;
        let placements = self.opening.chunks(&self.plan).flat_map(|chunk| self.plan.chunks[chunk].placements.clone());
        let elements: usize = placements.map(|number| self.plan.placements[number].len()).sum();
        let wanted = elements * layout.element.dtype.size();
        let is_cut = layout.chunk_bytes as u64 > whole_frames;
        let takes_most = wanted >= layout.chunk_bytes - layout.chunk_bytes / UNWANTED_SHARE;
        let first = match (layout.shards.first(), granularity(&layout.codec).read) {
            (Some(level), _) if level.index_at_start => FirstRead::Prefix(level.index_bytes),
            (Some(level), _) => FirstRead::Suffix(level.index_bytes),
            (None, Unit::Bytes) if is_cut && takes_most => FirstRead::PrefixThenRest(0),
            (None, Unit::Bytes) if is_cut => FirstRead::Unknown,
            (None, Unit::BloscBlock) if is_cut && takes_most => FirstRead::PrefixThenRest(FRAME_HEAD),
            (None, Unit::BloscBlock) if is_cut => FirstRead::Prefix(FRAME_HEAD),
            // A store remembers an object that is opened in part. A later read can then use the decoded cache without
            // fetching it.
            _ if context.decoded.is_some() => FirstRead::PrefixThenRest(0),
            _ => FirstRead::Whole,
        };
        let caching = match wanted {
            _ if *outgrows_cache => Caching::Never,
            BULK_BYTES.. => Caching::WhenReused,
            _ => Caching::Always,
        };
        let object = self.object().object;
        let key = self.source.key(object);
        if let Some(neighbours) = &self.opening.neighbours {
            let hint = OpenHint { caching, ..OpenHint::default() };
            return Opened::extent(&location.store, key, neighbours.range.clone(), hint).await.map(Some);
        }
        let most_bytes = layout.shards.is_empty().then(|| limits::stored_bytes(layout.chunk_bytes));
        let hint = OpenHint { first, caching, most_bytes, needs_no_len: !layout.shards.is_empty() };
        match Opened::new(&location.store, key, hint).await? {
            None if let Some(key) = layout.second_key(object) => {
                Opened::new(&location.store, location.key(&key), hint).await
            }
            opened => Ok(opened),
        }
    }

    /// Follows the shard indexes from level `depth` down, for `chunks` that all lie within `stored`.
    fn descend<'a>(
        &'a self,
        context: &'a ReadContext,
        chunks: Range<usize>,
        stored: Range<u64>,
        depth: usize,
        whole_frames: u64,
        found: &'a mut FoundPieces,
    ) -> BoxFuture<'a, Result<()>> {
        let layout = &self.source.layout;
        async move {
            if depth == layout.shards.len() {
                return self.add_pieces(chunks, Some(stored), whole_frames, found);
            }
            let index =
                self.read_index(context, depth, &stored).await.map_err(|error| self.stored().with_location(error))?;
            let entry = |chunk: usize| layout.entry(self.plan.chunks[chunk].address.inner, depth);
            found.pieces.reserve(chunks.len());
            let mut first = chunks.start;
            while first < chunks.end {
                let same =
                    first..(first + 1..chunks.end).find(|&next| entry(next) != entry(first)).unwrap_or(chunks.end);
                match index.get(entry(first)).map_err(|error| self.with_location(first, error))? {
                    Some(inner) if depth + 1 < layout.shards.len() => {
                        self.descend(context, same.clone(), inner, depth + 1, whole_frames, found).await?;
                    }
                    inner => self.add_pieces(same.clone(), inner, whole_frames, found)?,
                }
                first = same.end;
            }
            Ok(())
        }
        .boxed()
    }

    /// Adds the pieces of the one chunk that is at `stored`. If that is `None`, it marks all of `chunks` as absent.
    fn add_pieces(
        &self,
        chunks: Range<usize>,
        stored: Option<Range<u64>>,
        whole_frames: u64,
        found: &mut FoundPieces,
    ) -> Result<()> {
        let chunk = chunks.start;
        let Some(stored) = stored else {
            if self.source.missing == Missing::Error {
                return Err(self.with_location(chunk, error!(NotFound, "the chunk is absent, and missing=\"error\"")));
            }
            if !self.source.layout.element.states_fill {
                let cause = error!(Metadata, "the chunk is absent, and the array's \"fill_value\" is null or missing");
                return Err(self.with_location(chunk, cause));
            }
            found.absent.extend(chunks);
            return Ok(());
        };
        let size = stored.end - stored.start;
        let unit = granularity(&self.source.layout.codec).read;
        let layout = &self.source.layout;
        let decoded = self.plan.chunks[chunk].bytes;
        let is_short_strip =
            || layout.short_strip_shape(self.object_number(chunk)).is_some_and(|shape| layout.bytes_of(&shape) == size);
        check_size(size, decoded, unit == Unit::Bytes && (size == decoded as u64 || !is_short_strip()))
            .map_err(|error| self.with_location(chunk, error))?;
        match unit {
            Unit::Bytes => self.cutter(chunk).raw(stored.start, &mut found.pieces),
            Unit::BloscBlock if size > whole_frames => found.frames.push((chunk, stored)),
            Unit::BloscBlock | Unit::Chunk => found.pieces.push(self.cutter(chunk).whole(stored)),
        }
        Ok(())
    }

    /// Reads the index of the shard at level `depth`, unless it is cached.
    async fn read_index(&self, context: &ReadContext, depth: usize, shard: &Range<u64>) -> Result<Arc<ShardIndex>> {
        let level = &self.source.layout.shards[depth];
        let key = self.range_key(self.object().chunks.start, shard);
        if let Some(index) = key.and_then(|key| context.indexes.get(&key)) {
            return Ok(index);
        }
        let range = level.index_range(shard)?;
        // The index takes memory twice, as it is stored and once it is parsed.
        let _memory = if level.index_bytes > SMALL_INDEX {
            Some(context.budget.lease(2 * level.index_bytes).await)
        } else {
            None
        };
        let index = level.parse_index(&self.read(range).await?, shard)?;
        let Some(key) = key else { return Ok(index.into()) };
        let index = Arc::new(index.packed());
        context.indexes.insert(key, index.clone(), index.size());
        Ok(index)
    }

    /// Reads the header and the block table of a chunk's Blosc frame, unless they are cached.
    async fn read_frame_table(&self, context: &ReadContext, chunk: usize, stored: Range<u64>) -> Result<Arc<Frame>> {
        let key = self.range_key(chunk, &stored);
        if let Some(frame) = key.and_then(|key| context.frames.get(&key)) {
            return Ok(frame);
        }
        let with_location = |error| self.with_location(chunk, error);
        let mut head = self.read(stored.start..stored.end.min(stored.start + FRAME_HEAD)).await?;
        let header =
            Header::of_chunk(&head, stored.end - stored.start, self.plan.chunks[chunk].bytes).map_err(with_location)?;
        if header.table_end() > head.len() {
            head = self.read(stored.start..stored.start + header.table_end() as u64).await?;
        }
        let frame = Arc::new(Frame::parse(header, &head).map_err(with_location)?);
        key.into_iter().for_each(|key| context.frames.insert(key, frame.clone(), frame.size()));
        Ok(frame)
    }
}

fn check_size(stored: u64, decoded: usize, raw: bool) -> Result<()> {
    if stored == 0 {
        bail!(Corrupt, "the chunk is empty");
    }
    if raw && stored != decoded as u64 {
        bail!(Corrupt, "it has {stored} bytes, but the metadata says {decoded}");
    }
    if stored > limits::stored_bytes(decoded) {
        bail!(Corrupt, "it has {stored} bytes, far more than any encoding of {decoded} bytes");
    }
    Ok(())
}
