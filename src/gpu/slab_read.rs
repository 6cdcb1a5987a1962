//! Brings a batch of one object's pieces into a wave's slab, either as stored bytes or decoded by the CPU.

use std::{ops::Range, sync::Arc, time::Instant};

use super::{
    contents::{SlabContent, StagedPiece, WaveInput, WaveItem, WaveResources},
    cufile::CuFileTransport,
    read::{RangeRead, read_all},
    slab::{Staging, Upload},
};
use crate::{
    cuda::{CuFileHandle, GuardedStream},
    error::{Result, error},
    fetch::{LocalStats, ObjectPieces, RangeKey},
    memory::{self, Buffer},
    plan::pieces::PieceKind,
    runtime::{Tasks, blocking},
};

/// A batch of this many bytes is uploaded at once, while the rest of the wave is still being read. A smaller one waits
/// for its neighbours, since starting a copy costs as much as moving some tens of kilobytes.
const EARLY_UPLOAD_BYTES: usize = 512 << 10;
/// Two uploads become one if no more than this many bytes lie between them.
pub const UPLOAD_GAP: usize = 32 << 10;

/// The decoded bytes that make a task on another thread worthwhile.
const SHARE_BYTES: usize = 512 << 10;

/// How the bytes of a batch reach its room in the slab.
pub enum Transport {
    /// cuFile reads the stored bytes into the slab.
    CuFile(CuFileTransport, Arc<CuFileHandle>),
    /// The stored bytes are read into staging.
    Stored(Arc<Staging>),
    /// The stored bytes are read into this many bytes of ordinary memory, and the CPU decodes them into staging.
    Decoded(Arc<Staging>, usize),
}

/// A batch of reads of one object, with its room in a slab.
pub struct SlabRead {
    pub queue: Arc<GuardedStream<WaveResources>>,
    pub object: Arc<ObjectPieces>,
    pub transport: Transport,
    /// The range of the slab for the incoming bytes.
    pub room: Range<usize>,
    pub reads: Vec<RangeRead>,
    /// The pieces, each with the index of its read. They are marked as decoded until their stored bytes are put in the
    /// slab.
    pub pieces: Vec<(StagedPiece, usize)>,
}

impl SlabRead {
    /// Makes the reads, and queues the upload if it is large enough. It returns what is left for the wave to do.
    pub async fn run(mut self) -> Result<WaveInput> {
        let mut uploads = match &self.transport {
            Transport::CuFile(direct, handle) if self.read_by_cufile(*direct, handle).await? => {
                self.hold_stored(None);
                Vec::new()
            }
            Transport::CuFile(..) => {
                let staging = self.queue.stage(self.room.clone(), 0).await?;
                self.read_stored(staging).await?
            }
            Transport::Stored(staging) => self.read_stored(staging.clone()).await?,
            Transport::Decoded(staging, stored_bytes) => self.read_decoded(staging, *stored_bytes).await?,
        };
        let bytes: usize = uploads.iter().map(|upload| upload.part.len()).sum();
        self.object.source.counters.add(LocalStats { bytes_uploaded: bytes as u64, ..LocalStats::default() });
        if bytes >= EARLY_UPLOAD_BYTES {
            let queue = self.queue.clone();
            let uploads = std::mem::take(&mut uploads);
            // SAFETY: these bytes are this batch's, and it has finished writing them. The queue keeps their staging.
            let upload = move || uploads.iter().try_for_each(|upload| unsafe { upload.queue(queue.stream()) });
            let uploaded = self.object.stored().named_wait("the GPU", blocking(upload)).await?;
            uploaded.map_err(|error| self.queue.state.with_location(error))?;
        }
        release_object(self.object).await?;
        Ok(WaveInput { items: self.pieces.into_iter().map(|(piece, _)| WaveItem::Piece(piece)).collect(), uploads })
    }

    /// Marks every piece as stored in the slab, where its read put it.
    fn hold_stored(&mut self, staging: Option<Arc<Staging>>) {
        for (staged, read) in &mut self.pieces {
            let Range { start, end } = self.reads[*read].offsets(&staged.piece.stored);
            staged.content = SlabContent::Stored(self.room.start + start..self.room.start + end, staging.clone());
        }
    }

    async fn read_stored(&mut self, staging: Arc<Staging>) -> Result<Vec<Upload>> {
        // SAFETY: the room is this batch's, and each read has a place of its own in it.
        unsafe {
            read_all(&self.queue.state.context, &self.object, &self.reads, &staging.region(self.room.clone())).await
        }?;
        self.hold_stored(Some(staging.clone()));
        Ok(vec![Upload { staging, part: self.room.clone() }])
    }

    /// Reads the batch through cuFile. It returns false if that failed and pinned memory may be used instead.
    async fn read_by_cufile(&self, direct: CuFileTransport, handle: &Arc<CuFileHandle>) -> Result<bool> {
        let opened = self.object.stored();
        let profile = self.object.source.location.store.profile();
        for RangeRead { wanted, aligned, at } in &self.reads {
            let _ahead = self.queue.state.context.read_ahead(wanted.end - wanted.start, &profile).await;
            let start = Instant::now();
            let slab = self.queue.slab.clone();
            let handle = handle.clone();
            let offset = self.room.start + at;
            let Range { start: position, end } = *aligned;
            let read = move || {
                slab.device().register(direct.cufile);
                // SAFETY: the room is this read's, and no work that uses it is queued until the read has ended.
                unsafe {
                    handle.read(slab.device().context(), slab.address(0), offset, (end - position) as usize, position)
                }
            };
            let whole = |count: usize| match position + count as u64 {
                end if end >= wanted.end => Ok(count),
                end => Err(error!(Corrupt, "it ends at byte {end}, but had {} bytes when it was opened", opened.len())),
            };
            match opened.named_wait("cuFile", blocking(read)).await?.and_then(whole) {
                Ok(count) => {
                    let mut stats = LocalStats { bytes_cufile: count as u64, ..LocalStats::default() };
                    stats.count_read(count, start);
                    self.object.source.counters.add(stats);
                }
                Err(error) if direct.required => return Err(opened.with_location(error)),
                Err(_) => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Reads the pieces and decodes them on the CPU, except for those in the handle's cache.
    async fn read_decoded(&self, staging: &Arc<Staging>, stored_bytes: usize) -> Result<Vec<Upload>> {
        let state = &self.queue.state;
        let keyed = self.pieces.iter().map(|(staged, read)| (staged, *read, self.cache_key(staged)));
        let missed: Vec<_> = keyed.filter(|(staged, _, key)| !self.take_cached(staged, *key, staging)).collect();
        let hits = (self.pieces.len() - missed.len()) as u64;
        self.object.source.counters.add(LocalStats { cache_hits: hits, ..LocalStats::default() });

        if !missed.is_empty() {
            let is_direct = !self.object.stored().aligned(&(1..1)).is_empty();
            let memory = if is_direct {
                memory::staging(stored_bytes)
            } else {
                Buffer::new(stored_bytes).map(Buffer::into_region)
            }?;
            let reads: Vec<RangeRead> =
                missed.chunk_by(|a, b| a.1 == b.1).map(|same| self.reads[same[0].1].clone()).collect();
            // SAFETY: the memory is new, and each read has a place of its own in it.
            unsafe { read_all(&state.context, &self.object, &reads, &memory).await }?;

            let decode = |share: Vec<(StagedPiece, Range<usize>, Option<RangeKey>)>| {
                let state = state.clone();
                let staging = staging.clone();
                let memory = memory.clone();
                async move {
                    share.into_iter().try_for_each(|(staged, stored, key)| {
                        // SAFETY: the reads have ended, and each piece has decoded bytes of its own.
                        unsafe { staged.decode_on_cpu(&state, memory.slice(stored).bytes(), &staging, key) }
                    })
                }
            };
            let mut tasks = Tasks::new();
            let mut share = Vec::new();
            let mut share_bytes = 0;
            for (staged, read, key) in missed {
                if share_bytes >= SHARE_BYTES {
                    tasks.spawn(decode(std::mem::take(&mut share)));
                    share_bytes = 0;
                }
                share_bytes += staged.decoded_room().len();
                share.push((staged.clone(), self.reads[read].offsets(&staged.piece.stored), key));
            }
            decode(share).await?;
            tasks.join().await?;
        }

        let needed = |(staged, _): &(StagedPiece, usize)| Upload { staging: staging.clone(), part: staged.needed() };
        let mut uploads = Upload::joined(self.pieces.iter().map(needed).collect(), UPLOAD_GAP);
        // With its padding, the room touches the rooms beside it, so their uploads can become one copy.
        if let [only] = &mut uploads[..]
            && self.room.len() <= only.part.len() + UPLOAD_GAP
        {
            only.part = self.room.clone();
        }
        Ok(uploads)
    }

    fn cache_key(&self, staged: &StagedPiece) -> Option<RangeKey> {
        let cache = self.queue.state.context.decoded.as_ref()?;
        let is_kept = staged.piece.kind != PieceKind::Raw && cache.admits(staged.decoded_room().len());
        self.object.cache_key(&staged.piece).filter(|_| is_kept)
    }

    /// Copies a piece from the handle's cache of decoded pieces, and says whether that held it.
    fn take_cached(&self, staged: &StagedPiece, key: Option<RangeKey>, staging: &Arc<Staging>) -> bool {
        let cache = self.queue.state.context.decoded.as_ref();
        let Some(decoded) = cache.zip(key).and_then(|(cache, key)| cache.get(&key)) else { return false };
        let needed = staged.needed();
        let from = &decoded[needed.start - staged.decoded..][..needed.len()];
        // SAFETY: the piece's decoded bytes are its own.
        unsafe { staging.region(needed).part(0, from.len()).copy_from_slice(from) };
        true
    }
}

/// Drops a reference to an object. The last holder checks that the object did not change between its reads.
pub async fn release_object(object: Arc<ObjectPieces>) -> Result<()> {
    match Arc::into_inner(object) {
        Some(object) => object.stored().check_unchanged().await,
        None => Ok(()),
    }
}
