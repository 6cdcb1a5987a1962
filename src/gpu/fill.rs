//! Brings the pieces of one read into a wave's slab: stored, for the GPU to decode; or decoded by the CPU.

use std::{ops::Range, sync::Arc, time::Instant};

use super::{
    contents::{Held, Holds, Item, Part},
    direct::Direct,
    wave::{Filled, merged},
};
use crate::{
    cuda::{CuFileHandle, Queue},
    error::{Result, error},
    fetch::{Located, Place, Tally},
    memory::Buffer,
    plan::pieces::PieceKind,
    runtime::{Tasks, blocking},
};

/// This many bytes are uploaded as soon as they are there, while the rest of the wave is still being read. Fewer wait
/// for their neighbours, since a copy costs as much as moving some tens of kilobytes.
const EARLY_UPLOAD_BYTES: usize = 512 << 10;
const UPLOAD_GAP: usize = 32 << 10;

/// Decoded bytes that make it worth calling on another thread.
const SHARE_BYTES: usize = 512 << 10;

const ODD_ZSTD: &str = "CPU: nvCOMP does not document Zstd frames with a checksum or a dictionary, or without a size";

/// One read of an object, with its room in a slab.
pub struct Fill {
    pub queue: Arc<Queue<Held>>,
    pub object: Arc<Located>,
    pub direct: Option<(Direct, Arc<CuFileHandle>)>,
    /// The bytes of the object that the parts need, and the aligned ones around them that are read.
    pub wanted: Range<u64>,
    pub aligned: Range<u64>,
    /// The room for the bytes that are read, and for all that they decode to.
    pub stored: Range<usize>,
    pub decoded: Range<usize>,
    pub parts: Vec<Part>,
}

impl Fill {
    pub async fn run(mut self) -> Result<Filled> {
        let shared = self.queue.shared.clone();
        let mut uploads = Vec::new();
        let keys: Vec<Option<Place>> = self.parts.iter().map(|part| self.cache_key(part)).collect();
        let hits = self.take_cached(&keys);
        if hits < self.parts.len() {
            let profile = self.object.source.location.store.profile();
            let _ahead = shared.context.read_ahead(self.wanted.end - self.wanted.start, &profile).await;
            if self.read_direct().await? {
                self.parts.iter_mut().for_each(|part| part.holds = Holds::StoredOnDevice);
            } else {
                self.read_pinned().await?;
                self.decode_on_cpu(keys).await?;
            }
        }
        if self.parts.iter().any(|part| part.holds == Holds::Stored) {
            uploads.push(self.stored.clone());
        }
        let decoded: Vec<_> = self.parts.iter().filter(|part| part.holds == Holds::Decoded).map(Part::needed).collect();
        let mut decoded = merged(decoded, UPLOAD_GAP);
        // With its padding, the room touches its neighbours', and they make one copy.
        if let [only] = &mut decoded[..]
            && self.decoded.len() <= only.len() + UPLOAD_GAP
        {
            *only = self.decoded.clone();
        }
        uploads.extend(decoded);

        let bytes: usize = uploads.iter().map(Range::len).sum();
        self.object.source.counters.add(Tally {
            bytes_uploaded: bytes as u64,
            cache_hits: hits as u64,
            ..Tally::default()
        });
        if bytes >= EARLY_UPLOAD_BYTES {
            let (queue, uploads) = (self.queue.clone(), std::mem::take(&mut uploads));
            // SAFETY: these bytes are this read's, and it has finished writing them. The queue keeps the slab.
            let upload =
                move || uploads.into_iter().try_for_each(|part| unsafe { queue.slab.upload(part, queue.stream()) });
            self.object.stored().watch("the GPU", blocking(upload)).await?.map_err(|error| shared.blame(error))?;
        }
        finish_with(self.object).await?;
        Ok(Filled { items: self.parts.into_iter().map(Item::Piece).collect(), uploads })
    }

    fn cache_key(&self, part: &Part) -> Option<Place> {
        let (cache, piece) = (self.queue.shared.context.decoded.as_ref()?, &part.piece);
        let kept = !part.by_gpu && piece.kind != PieceKind::Raw && cache.admits(piece.decoded_bytes(&self.object.plan));
        self.object.cache_key(&piece.stored).filter(|_| kept)
    }

    /// Takes what the handle's cache of decoded pieces holds, and says how many pieces that is.
    fn take_cached(&mut self, keys: &[Option<Place>]) -> usize {
        let Some(cache) = &self.queue.shared.context.decoded else { return 0 };
        let cached = self.parts.iter_mut().zip(keys).filter_map(|(part, key)| Some((part, cache.get(key.as_ref()?)?)));
        let copy = |(part, decoded): (&mut Part, Arc<Buffer>)| {
            let (to, from) = (part.needed(), part.needed().start - part.decoded);
            // SAFETY: the piece's decoded bytes are its own.
            unsafe {
                self.queue.slab.region(to.clone()).part(0, to.len()).copy_from_slice(&decoded[from..][..to.len()])
            };
            part.holds = Holds::Decoded;
        };
        cached.map(copy).count()
    }

    /// Says whether cuFile has read the bytes.
    async fn read_direct(&self) -> Result<bool> {
        let Some((direct, handle)) = self.direct.clone() else { return Ok(false) };
        let (slab, offset, start) = (self.queue.slab.clone(), self.stored.start, Instant::now());
        let (position, len) = (self.aligned.start, (self.aligned.end - self.aligned.start) as usize);
        let read = move || {
            slab.device().register(direct.cufile);
            // SAFETY: the room is this read's, and no work that uses it is queued until the read has ended.
            unsafe { handle.read(slab.device().context(), slab.address(0), offset, len, position) }
        };
        let outcome = self.object.stored().watch("cuFile", blocking(read)).await?.and_then(|count| {
            match position + count as u64 {
                end if end >= self.wanted.end => Ok(count),
                end => Err(error!(
                    Corrupt,
                    "it ends at byte {end}, but had {} bytes when it was opened",
                    self.object.stored().len()
                )),
            }
        });
        match outcome {
            Ok(count) => {
                let mut tally = Tally { bytes_cufile: count as u64, ..Tally::default() };
                tally.count_read(count, start);
                self.object.source.counters.add(tally);
                Ok(true)
            }
            Err(error) if direct.required => Err(self.object.stored().blame(error)),
            Err(_) => Ok(false),
        }
    }

    async fn read_pinned(&self) -> Result<()> {
        let (opened, start, mut tally) = (self.object.stored(), Instant::now(), Tally::default());
        let within = |range: &Range<u64>| {
            let offset = |position: u64| self.stored.start + (position - self.aligned.start) as usize;
            // SAFETY: the room is this read's.
            unsafe { self.queue.slab.region(offset(range.start)..offset(range.end)) }
        };
        let wanted = within(&self.wanted);
        // SAFETY: as above.
        if !opened.read_cached(self.wanted.start, unsafe { wanted.part(0, wanted.len()) }) {
            opened.read_into(&self.wanted, within(&opened.aligned(&self.wanted))).await?;
        }
        tally.count_read(wanted.len(), start);
        self.object.source.counters.add(tally);
        Ok(())
    }

    /// Decodes the pieces that are not the GPU's, sharing much work among the threads.
    async fn decode_on_cpu(&mut self, keys: Vec<Option<Place>>) -> Result<()> {
        let (shared, slab) = (&self.queue.shared, &self.queue.slab);
        let run = |share: Vec<(Part, Option<Place>)>| {
            let (shared, slab) = (shared.clone(), slab.clone());
            // SAFETY: the read has ended, and each piece has decoded bytes of its own.
            async move { share.into_iter().try_for_each(|(part, key)| unsafe { part.decode_on_cpu(&shared, &slab, key) }) }
        };
        let (mut tasks, mut share, mut bytes) = (Tasks::new(), Vec::new(), 0);
        for (part, key) in self.parts.iter_mut().zip(keys) {
            if part.by_gpu && part.is_odd_zstd_frame(slab) {
                part.by_gpu = false;
                part.object.source.counters.set_gpu_route(ODD_ZSTD.into());
                part.object.source.counters.add(Tally { pieces_refused: 1, ..Tally::default() });
            }
            if part.by_gpu || part.holds == Holds::Decoded || part.piece.kind == PieceKind::Raw {
                continue;
            }
            if bytes >= SHARE_BYTES {
                tasks.spawn(run(std::mem::take(&mut share)));
                bytes = 0;
            }
            bytes += part.piece.decoded_bytes(&part.object.plan);
            share.push((part.clone(), key));
            part.holds = Holds::Decoded;
        }
        run(share).await?;
        tasks.join().await
    }
}

/// Lets go of an object. Whoever is last makes sure that all of its reads were of one version.
pub async fn finish_with(object: Arc<Located>) -> Result<()> {
    match Arc::into_inner(object) {
        Some(object) => object.stored().check_unchanged().await,
        None => Ok(()),
    }
}
