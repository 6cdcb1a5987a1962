//! Requests for one object, tried until they succeed or must be given up. All of this runs on the network's threads.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use object_store::GetRange;

use super::{
    answer::{Answer, Identity},
    attempts::{Attempts, hedged},
    failure::Failure,
    network::{Heartbeat, Permit, RequestQueue},
    service::Service,
};
use crate::{
    error::{Result, bail, error},
    io::{FirstRead, Profile},
};

/// The smallest range that can be asked for. Unlike HEAD, it works with a URL signed for GET, and its errors say why.
const PROBE: Range<u64> = 0..1;

/// A read of more than twice this is made in parts of this size at once, since a cloud limits each connection.
pub const PART_BYTES: u64 = Profile::REMOTE.coalescing.longest;

/// Skipping more bytes of an answer than this costs more than another request.
pub const SKIPPED_BYTES: u64 = 1 << 20;

/// How many answers in a row may replace a silent one without bringing a new byte. A server that ignores `Range` and
/// always stops at the same place would otherwise never time out.
const REPLACEMENTS: u32 = 3;

/// The object that requests are made for, with counts of what has arrived of it.
pub struct RemoteTarget {
    pub service: Arc<Service>,
    path: String,
    /// The bytes that have arrived and that no read asked for.
    pub surplus: AtomicU64,
    /// How many answers reads have taken bytes from.
    pub answers_used: AtomicU64,
}

impl RemoteTarget {
    pub fn new(service: Arc<Service>, path: String) -> Self {
        Self { service, path, surplus: AtomicU64::new(0), answers_used: AtomicU64::new(0) }
    }

    /// Returns the same object with new counts.
    pub fn afresh(&self) -> Self {
        Self::new(self.service.clone(), self.path.clone())
    }

    /// Returns text that tells this object from any other, and stays the same when a signature in its URL is renewed.
    pub fn resource(&self) -> String {
        let config = &self.service.config;
        let endpoints = ["aws_endpoint_url_s3", "endpoint", "base_url", "account_name"];
        let mut parts = endpoints.map(|name| config.setting(name).unwrap_or_default()).to_vec();
        parts.extend([&*config.origin.scheme, &config.origin.authority, &self.path]);
        parts.extend(config.origin.lasting_query());
        parts.join("\n")
    }

    pub async fn permit(&self, queue: RequestQueue<'_>, heartbeat: &Heartbeat) -> Permit {
        heartbeat.permit(queue, self.silence_limit()).await
    }

    pub fn silence_limit(&self) -> Duration {
        self.service.config.policy.silence_limit()
    }

    /// Makes the request that opens the object, and returns its answer, or `None` if the object is absent.
    pub async fn first(&self, first: FirstRead, heartbeat: &Heartbeat) -> Result<Option<Answer>> {
        let service = &*self.service;
        if first != FirstRead::Nothing || service.refuses_head.load(Relaxed) {
            return self.first_by_get(first, heartbeat).await;
        }
        // The answer to HEAD has no body to say why it failed, so GET decides that.
        let mut attempts = service.attempts(heartbeat);
        let is_useless = match attempts.make(|| service.head(&self.path)).await {
            Ok(answer) if answer.identity.len.is_some() && answer.identity.tag().is_some() => return Ok(Some(answer)),
            Err(failure) if service.config.policy.is_refusal(&failure) => {
                attempts.after(failure).await.map(|()| false)?
            }
            _ => true,
        };
        let answer = self.first_by_get(first, heartbeat).await?;
        service
            .refuses_head
            .fetch_or(is_useless && answer.as_ref().is_some_and(|answer| answer.identity.tag().is_some()), Relaxed);
        Ok(answer)
    }

    async fn first_by_get(&self, first: FirstRead, heartbeat: &Heartbeat) -> Result<Option<Answer>> {
        let service = &*self.service;
        let mut range = match first {
            FirstRead::Whole => None,
            FirstRead::Prefix(count @ 1..) => Some(GetRange::Bounded(0..count)),
            FirstRead::PrefixThenRest(count) => Some(GetRange::Bounded(0..count + PART_BYTES)),
            FirstRead::Range(start, end) if start < end => Some(GetRange::Bounded(start..end)),
            FirstRead::Suffix(count @ 1..) if !service.ignores_suffixes.load(Relaxed) => Some(GetRange::Suffix(count)),
            _ => Some(GetRange::Bounded(PROBE)),
        };
        let mut attempts = service.attempts(heartbeat);
        loop {
            match (attempts.make(|| service.get(&self.path, range.clone(), None)).await, &range) {
                (Ok(answer), Some(GetRange::Suffix(count)))
                    if !answer.partial && answer.rest.end > count.saturating_add(SKIPPED_BYTES) =>
                {
                    service.ignores_suffixes.store(true, Relaxed);
                    range = Some(GetRange::Bounded(PROBE));
                }
                (Ok(answer), _) => {
                    heartbeat.beat();
                    return Ok(Some(answer));
                }
                (Err(failure), _) if failure.is_absence() => return Ok(None),
                (Err(failure), asked) => match (asked, failure.status()) {
                    // Not every server knows a range that counts from the end, and an empty object has no range at all.
                    (Some(GetRange::Suffix(_)), Some(400 | 416 | 501)) => range = Some(GetRange::Bounded(PROBE)),
                    (Some(_), Some(416)) => range = None,
                    _ => attempts.after(failure).await?,
                },
            }
        }
    }

    /// Asks whether the object is still that of `identity`. The server sends at most one byte to say so.
    pub async fn is_unchanged(&self, identity: &Identity, permit: Permit, heartbeat: &Heartbeat) -> Result<bool> {
        let mut attempts = self.service.attempts(heartbeat);
        loop {
            match attempts.make(|| self.service.get(&self.path, Some(GetRange::Bounded(PROBE)), identity.tag())).await {
                Ok(answer) => {
                    let is_same = answer.identity.agrees_with(identity);
                    answer.release(permit);
                    return Ok(is_same);
                }
                Err(failure) if failure.status() == Some(304) => return Ok(true),
                Err(failure) if failure.is_absence() || failure.status() == Some(416) => return Ok(false),
                Err(failure) => attempts.after(failure).await?,
            }
        }
    }

    /// Requests `range`, and returns an answer that holds its start, or `None` if the object is no longer that of
    /// `identity`.
    pub async fn ask(&self, identity: &Identity, range: Range<u64>, heartbeat: &Heartbeat) -> Result<Option<Answer>> {
        self.ask_within(identity, range, &mut self.service.attempts(heartbeat), heartbeat).await
    }

    async fn ask_within(
        &self,
        identity: &Identity,
        range: Range<u64>,
        attempts: &mut Attempts<'_>,
        heartbeat: &Heartbeat,
    ) -> Result<Option<Answer>> {
        loop {
            match attempts.make(|| self.ask_once(identity, range.clone())).await {
                Ok(answer) => {
                    if attempts.is_first() {
                        heartbeat.beat();
                    }
                    return Ok(answer);
                }
                Err(failure) => attempts.after(failure).await?,
            }
        }
    }

    async fn ask_once(&self, identity: &Identity, range: Range<u64>) -> Result<Option<Answer>, Failure> {
        match self.service.get(&self.path, Some(GetRange::Bounded(range.clone())), None).await {
            Ok(answer) if !answer.identity.agrees_with(identity) => Ok(None),
            Ok(answer) if answer.rest.contains(&range.start) => Ok(Some(answer)),
            Ok(_) => Err(Failure::Passing("the server sent other bytes than those asked for".into())),
            Err(failure) if failure.is_absence() || failure.status() == Some(416) => Ok(None),
            Err(failure) => Err(failure),
        }
    }

    /// Waits for more bytes of `answer`. If it stays silent, an answer from `again` may overtake it, and is then
    /// returned.
    async fn wait_for_bytes<F: Future<Output = Result<Answer, Failure>>>(
        &self,
        answer: &mut Answer,
        replacements: u32,
        again: impl Fn() -> F,
    ) -> Result<Option<Answer>, Failure> {
        let service = &*self.service;
        let delay = if replacements < REPLACEMENTS { service.config.policy.hedge_delay() } else { Duration::MAX };
        let first = answer.wait().map(|waited| waited.map(|()| None).map_err(|cause| service.broken(&cause)));
        let another = || {
            let request = again();
            async move {
                let mut other = request.await?;
                other.wait().await.map_err(|cause| service.broken(&cause))?;
                Ok(Some(other))
            }
        };
        hedged(delay, first, another).await
    }

    /// Downloads the `wanted` bytes, and gives them to `sink` in order, each run with its offset. It starts with
    /// `answer` if that holds the first byte, and returns the last answer.
    pub async fn receive(
        &self,
        identity: &Identity,
        mut answer: Option<Answer>,
        mut wanted: Range<u64>,
        mut sink: impl FnMut(u64, &[u8]),
        heartbeat: &Heartbeat,
    ) -> Result<Option<Answer>> {
        let changed = || error!(Io, "it was written to while it was being read");
        let mut attempts = self.service.attempts(heartbeat);
        let mut replacements = 0;
        while !wanted.is_empty() {
            let mut current = match answer.take().filter(|answer| answer.rest.contains(&wanted.start)) {
                Some(answer) => answer,
                None => {
                    self.ask_within(identity, wanted.clone(), &mut attempts, heartbeat).await?.ok_or_else(changed)?
                }
            };
            let failure = loop {
                if wanted.is_empty() || current.rest.is_empty() {
                    break None;
                }
                let again =
                    || self.ask_once(identity, wanted.clone()).map(|answer| answer?.ok_or_else(|| changed().into()));
                match self.wait_for_bytes(&mut current, replacements, again).await {
                    Ok(None) => {}
                    Ok(Some(other)) => {
                        current = other;
                        replacements += 1;
                    }
                    Err(failure) => break Some(failure),
                }
                let start = current.rest.start;
                let Some(bytes) = current.take(wanted.end) else {
                    break Some(Failure::Passing("the server's answer was cut short".into()));
                };
                heartbeat.beat();
                // A server that ignores `Range` starts before what is wanted.
                let (skipped, new) = bytes.split_at((wanted.start - start).min(bytes.len() as u64) as usize);
                self.surplus.fetch_add(skipped.len() as u64, Relaxed);
                if !new.is_empty() {
                    sink(wanted.start, new);
                    self.answers_used.fetch_add(u64::from(!current.is_used), Relaxed);
                    current.is_used = true;
                    wanted.start = current.rest.start;
                    attempts = self.service.attempts(heartbeat);
                    replacements = 0;
                }
            };
            match failure {
                Some(failure) => {
                    drop(current);
                    attempts.after(failure).await?;
                }
                None => answer = Some(current),
            }
        }
        Ok(answer)
    }

    /// Reads an answer of unknown length to its end, which must come within `limit` bytes. Returns the object's
    /// identity, with its bytes if there are no more than `keep`, or `None` if the object has vanished.
    pub async fn measure(
        &self,
        mut answer: Answer,
        keep: u64,
        limit: u64,
        heartbeat: &Heartbeat,
    ) -> Result<Option<(Identity, Option<Vec<u8>>)>> {
        let mut kept = Vec::new();
        let mut attempts = self.service.attempts(heartbeat);
        let mut replacements = 0;
        loop {
            let again = || self.service.get(&self.path, None, None);
            match self.wait_for_bytes(&mut answer, replacements, again).await {
                Ok(None) => {}
                Ok(Some(other)) => {
                    self.surplus.fetch_add(answer.rest.start, Relaxed);
                    answer = other;
                    replacements += 1;
                }
                Err(failure) => {
                    self.surplus.fetch_add(answer.rest.start, Relaxed);
                    attempts.after(failure).await?;
                    let Some(other) = self.first_by_get(FirstRead::Whole, heartbeat).await? else { return Ok(None) };
                    answer = other;
                    continue;
                }
            }
            // An answer that took the place of another starts at the beginning.
            kept.truncate(answer.rest.start as usize);
            let Some(bytes) = answer.take(u64::MAX) else { break };
            if answer.rest.start > limit {
                bail!(Limit, "the server does not say how long it is, and it passes the limit of {limit} bytes");
            }
            heartbeat.beat();
            if answer.rest.start <= keep {
                kept.extend_from_slice(&bytes);
            }
        }
        let len = answer.rest.start;
        answer.identity.len = Some(len);
        let kept = (kept.len() as u64 == len).then_some(kept);
        self.surplus.fetch_add(if kept.is_some() { 0 } else { len }, Relaxed);
        Ok(Some((answer.identity, kept)))
    }
}
