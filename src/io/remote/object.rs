//! An open remote object.
//!
//! The request that opens an object also asks for its first read. A small answer is kept in memory. A large one, an
//! *early* answer, is left unread on its connection until its read comes with memory from the budget. Every later
//! answer must be of the same content. Where the server's headers cannot show that, bytes that came from several
//! answers are read a second time and compared.

use std::{
    ops::Range,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::SystemTime,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, try_join_all},
};
use xxhash_rust::xxh64::{Xxh64, xxh64};

use super::{
    answer::{Answer, Identity},
    network::{Heartbeat, Network, Permit, RequestQueue},
    target::{PART_BYTES, RemoteTarget, SKIPPED_BYTES},
};
use crate::{
    error::Result,
    io::{FirstRead, Object, OpenHint, Version},
    limits,
    memory::{Buffer, RegionMut},
    runtime::lock,
};

/// An object of up to this size is read as it is opened. Its connection's buffer would hold as much.
const SMALL_BYTES: u64 = 16 << 10;

/// An object of up to this size is kept when it must be read to learn its length. A larger one is read twice.
const UNSIZED_KEPT_BYTES: u64 = 256 << 10;

pub struct RemoteObject(Arc<ObjectState>);

struct ObjectState {
    target: RemoteTarget,
    identity: Identity,
    /// The offset and the bytes that came with the opening.
    held: Mutex<Option<(u64, Arc<Buffer>)>>,
    early: Mutex<Vec<EarlyAnswer>>,
    /// The ranges that were read, if nothing else would show that the object was replaced among them.
    record: Option<Mutex<Vec<RangeDigest>>>,
}

/// The hash of a range of an object.
struct RangeDigest {
    range: Range<u64>,
    hash: u64,
}

/// An answer that has begun to arrive before its read was made.
struct EarlyAnswer {
    /// The range that was asked for, which is less than the answer holds if the server ignores `Range`.
    asked: Range<u64>,
    answer: Answer,
    permit: Permit,
}

impl RemoteObject {
    /// Makes the object as it was when `identity` was learnt. No request is made.
    pub fn new(target: RemoteTarget, identity: Identity, checks_reads: bool) -> Self {
        let record = (checks_reads && !identity.shows_changes()).then(Mutex::default);
        Self(Arc::new(ObjectState { target, identity, held: Mutex::default(), early: Mutex::default(), record }))
    }

    /// Requests the object as it is now, or returns `None` if it is absent. `checks_reads` says that
    /// [`Object::has_changed`] will be called.
    pub async fn open(target: RemoteTarget, hint: OpenHint, checks_reads: bool) -> Result<Option<Self>> {
        let first = hint.first;
        Network::run(|heartbeat| async move {
            let permit = target.permit(target.service.early_queue(), &heartbeat).await;
            let Some(answer) = target.first(first, &heartbeat).await? else { return Ok(None) };
            let Some(len) = answer.identity.len else {
                let limit = hint.most_bytes.unwrap_or(u64::MAX).min(limits::UNSIZED_BYTES);
                let measured = target.measure(answer, UNSIZED_KEPT_BYTES, limit, &heartbeat).await?;
                let Some((identity, bytes)) = measured else { return Ok(None) };
                let object = Self::new(target, identity, checks_reads);
                *lock(&object.0.held) =
                    bytes.map(|bytes| Buffer::from_slice(&bytes)).transpose()?.map(|b| (0, b.into()));
                return Ok(Some(object));
            };
            let object = Self::new(target, answer.identity.clone(), checks_reads);
            let wanted = match first {
                _ if len <= SMALL_BYTES && answer.rest == (0..len) => 0..len,
                FirstRead::Whole => {
                    object.0.keep(vec![EarlyAnswer { asked: 0..len, answer, permit }]);
                    return Ok(Some(object));
                }
                FirstRead::Range(start, end) => {
                    object.0.keep(vec![EarlyAnswer { asked: start..end, answer, permit }]);
                    return Ok(Some(object));
                }
                FirstRead::Prefix(count) | FirstRead::PrefixThenRest(count) => 0..count.min(len),
                FirstRead::Suffix(count) => len.saturating_sub(count)..len,
                FirstRead::Unknown | FirstRead::Nothing => 0..0,
            };
            let mut buffer = Buffer::new((wanted.end - wanted.start) as usize)?;
            match (object.0.fill(Some(answer), wanted.start, &mut buffer, &heartbeat).await?, first) {
                (Some(answer), FirstRead::PrefixThenRest(count)) if !answer.rest.is_empty() => {
                    object.0.keep(vec![EarlyAnswer { asked: wanted.end..count + PART_BYTES, answer, permit }]);
                }
                (Some(answer), _) => answer.release(permit),
                (None, _) => {}
            }
            *lock(&object.0.held) = Some((wanted.start, buffer.into()));
            Ok(Some(object))
        })
        .await
    }

    pub fn identity(&self) -> &Identity {
        &self.0.identity
    }
}

impl ObjectState {
    /// Keeps early answers for their reads, but not for so long that the server or the requests in the queue give up.
    fn keep(self: &Arc<Self>, answers: Vec<EarlyAnswer>) {
        lock(&self.early).extend(answers);
        let shared = Arc::downgrade(self);
        let silence_limit = self.target.silence_limit();
        tokio::spawn(async move {
            tokio::time::sleep(silence_limit).await;
            shared.upgrade().inspect(|shared| lock(&shared.early).clear());
        });
    }

    /// Fills the start of `into` with the bytes from `offset` on that came with the opening, and returns their count.
    fn copy_held(&self, offset: u64, into: &mut [u8]) -> usize {
        let mut held = lock(&self.held);
        let Some((start, buffer)) = &*held else { return 0 };
        let bytes = offset.checked_sub(*start).and_then(|skipped| buffer.get(skipped as usize..)).unwrap_or_default();
        let count = bytes.len().min(into.len());
        into[..count].copy_from_slice(&bytes[..count]);
        if into.len() == buffer.len() && count == into.len() && count as u64 > SMALL_BYTES {
            *held = None;
        }
        count
    }

    /// Downloads into `into` from `offset`, starting with `answer` if that holds the first byte. Returns the last
    /// answer.
    async fn fill(
        &self,
        answer: Option<Answer>,
        offset: u64,
        into: &mut [u8],
        heartbeat: &Heartbeat,
    ) -> Result<Option<Answer>> {
        let range = offset..offset + into.len() as u64;
        let copy = |at: u64, bytes: &[u8]| into[(at - offset) as usize..][..bytes.len()].copy_from_slice(bytes);
        let last = self.target.receive(&self.identity, answer, range.clone(), copy, heartbeat).await?;
        if let Some(record) = self.record.as_ref().filter(|_| !range.is_empty()) {
            lock(record).push(RangeDigest { range, hash: xxh64(into, 0) });
        }
        Ok(last)
    }

    /// Downloads a range again, and returns whether it has the same hash as before.
    async fn still_has(self: Arc<Self>, digest: RangeDigest, heartbeat: Heartbeat) -> Result<bool> {
        let permit = self.target.permit(RequestQueue::Reads, &heartbeat).await;
        let mut hasher = Xxh64::new(0);
        let hash = |_, bytes: &[u8]| hasher.update(bytes);
        if let Some(last) = self.target.receive(&self.identity, None, digest.range.clone(), hash, &heartbeat).await? {
            last.release(permit);
        }
        self.target.surplus.fetch_add(digest.range.end - digest.range.start, Relaxed);
        Ok(hasher.digest() == digest.hash)
    }

    async fn read_part(self: Arc<Self>, offset: u64, mut into: RegionMut, heartbeat: Heartbeat) -> Result<RegionMut> {
        let serves =
            |early: &mut EarlyAnswer| early.asked.contains(&offset) && offset - early.asked.start <= SKIPPED_BYTES;
        let early = lock(&self.early).extract_if(.., serves).next();
        let (answer, permit) = match early {
            Some(EarlyAnswer { answer, permit, .. }) => (Some(answer), permit),
            None => (None, self.target.permit(RequestQueue::Reads, &heartbeat).await),
        };
        if let Some(last) = self.fill(answer, offset, &mut into, &heartbeat).await? {
            last.release(permit);
        }
        Ok(into)
    }

    async fn confirm(self: Arc<Self>, reads: Vec<Range<u64>>, heartbeat: Heartbeat) -> Result<bool> {
        let queue = self.target.service.early_queue();
        let first = self.target.permit(queue, &heartbeat).await;
        if reads.is_empty() {
            return self.target.is_unchanged(&self.identity, first, &heartbeat).await;
        }
        // Waiting for a second connection while holding one could deadlock, so only free ones are taken.
        let permits = [first].into_iter().chain(std::iter::from_fn(|| heartbeat.spare_permit(queue)));
        let ask = async |(asked, permit): (Range<u64>, Permit)| -> Result<_> {
            let answer = self.target.ask(&self.identity, asked.clone(), &heartbeat).await?;
            Ok(answer.map(|answer| EarlyAnswer { asked, answer, permit }))
        };
        let asking: Vec<_> = reads.into_iter().zip(permits).map(ask).collect();
        let answers: Option<Vec<_>> = try_join_all(asking).await?.into_iter().collect();
        Ok(answers.map(|answers| self.keep(answers)).is_some())
    }
}

impl Object for RemoteObject {
    fn len(&self) -> u64 {
        self.0.identity.len.expect("opening learns the length")
    }

    fn version(&self) -> Option<Version> {
        self.0.identity.version()
    }

    fn validator(&self) -> Option<String> {
        Some(format!("{}\n{}", self.0.identity.lasting_tag()?, self.0.target.resource()))
    }

    fn etag(&self) -> Option<&str> {
        self.0.identity.tag()
    }

    fn modified(&self) -> Option<SystemTime> {
        self.0.identity.modified()
    }

    fn take_surplus(&self) -> u64 {
        self.0.target.surplus.swap(0, Relaxed)
    }

    fn read_cached(&self, offset: u64, into: &mut [u8]) -> bool {
        self.0.copy_held(offset, into) == into.len()
    }

    fn read_into(&self, offset: u64, into: RegionMut) -> BoxFuture<'_, Result<RegionMut>> {
        async move {
            let mut into = into.truncated(self.len().saturating_sub(offset) as usize);
            let count = into.len();
            let held = self.0.copy_held(offset, &mut into);
            let split = count as u64 > 2 * PART_BYTES && !self.0.target.service.ignores_ranges.load(Relaxed);
            let step = if split { PART_BYTES as usize } else { count.max(1) };
            let (front, mut rest) = into.split_at(held);
            let mut parts = Vec::new();
            for start in (held..count).step_by(step) {
                let shared = self.0.clone();
                let part;
                (part, rest) = rest.split_at(step.min(count - start));
                parts.push(Network::run(move |heartbeat| shared.read_part(offset + start as u64, part, heartbeat)));
            }
            Ok(try_join_all(parts).await?.into_iter().fold(front, RegionMut::unsplit))
        }
        .boxed()
    }

    /// Where the headers show changes, there is nothing to check: a read of another content fails by itself.
    fn has_changed(&self) -> BoxFuture<'_, Result<bool>> {
        let digests = match &self.0.record {
            Some(record) if self.0.target.answers_used.load(Relaxed) > 1 => std::mem::take(&mut *lock(record)),
            _ => return std::future::ready(Ok(false)).boxed(),
        };
        let checks =
            digests.into_iter().map(|digest| Network::run(|heartbeat| self.0.clone().still_has(digest, heartbeat)));
        try_join_all(checks).map(|same| Ok(same?.contains(&false))).boxed()
    }

    fn recording_reads(&self) -> Option<Box<dyn Object>> {
        if self.0.identity.shows_changes() {
            return None;
        }
        let object = Self::new(self.0.target.afresh(), self.0.identity.clone(), true);
        lock(&object.0.held).clone_from(&lock(&self.0.held));
        Some(Box::new(object))
    }

    fn confirm(&self, reads: Vec<Range<u64>>) -> BoxFuture<'_, Result<bool>> {
        Network::run(|heartbeat| self.0.clone().confirm(reads, heartbeat)).boxed()
    }
}
