//! Requests for one object, tried until they succeed or must be given up. All of this runs on the network's threads.

use std::{ops::Range, sync::Arc, time::Duration};

use object_store::GetRange;

use super::{
    address::Provider,
    answer::{Answer, Identity},
    failure::{Attempts, Failure},
    network::{Permit, Pulse, Queue},
    service::Service,
};
use crate::{
    error::{Result, bail, error},
    io::FirstRead,
    limits,
    memory::Region,
};

/// The least that can be asked for. Unlike HEAD, it works with a URL signed for GET, and its errors say why.
pub const PROBE: Range<u64> = 0..1;

/// A read of more than twice this is made in parts of this size at once, since a cloud limits each connection.
pub const PART_BYTES: u64 = 8 << 20;

/// An object of a service.
#[derive(Clone)]
pub struct Target {
    pub service: Arc<Service>,
    pub path: Arc<str>,
}

impl Target {
    pub async fn permit(&self, queue: Queue<'_>, pulse: &Pulse) -> Permit {
        pulse.permit(queue, self.patience()).await
    }

    pub fn patience(&self) -> Duration {
        self.service.config.policy.patience()
    }

    fn attempts(&self) -> Attempts<'_> {
        Attempts::new(&self.service.config.policy)
    }

    /// The answer to the first request, or `None` if the object is absent.
    pub async fn first(&self, first: FirstRead, pulse: &Pulse) -> Result<Option<Answer>> {
        let mut range = match first {
            FirstRead::Whole => None,
            FirstRead::Prefix(count @ 1..) => Some(GetRange::Bounded(0..count)),
            FirstRead::PrefixThenRest(count) => Some(GetRange::Bounded(0..count + PART_BYTES)),
            FirstRead::Suffix(count @ 1..) if self.service.config.origin.provider != Provider::Azure => {
                Some(GetRange::Suffix(count))
            }
            _ => Some(GetRange::Bounded(PROBE)),
        };
        let mut attempts = self.attempts();
        loop {
            match self.service.get(&self.path, range.clone()).await {
                Ok(answer) => {
                    pulse.beat();
                    return Ok(Some(answer));
                }
                Err(failure) if failure.is_absence() => return Ok(None),
                Err(failure) => match (&range, failure.status()) {
                    // Not every server knows a range that counts from the end, and an empty object has no range at all.
                    (Some(GetRange::Suffix(_)), Some(400 | 416 | 501)) => range = Some(GetRange::Bounded(PROBE)),
                    (Some(_), Some(416)) => range = None,
                    _ => attempts.after(failure).await?,
                },
            }
        }
    }

    /// An answer that holds the start of `range`, or `None` if the object is no longer that of `identity`.
    pub async fn ask(&self, identity: &Identity, range: Range<u64>, pulse: &Pulse) -> Result<Option<Answer>> {
        self.ask_within(identity, range, &mut self.attempts(), pulse).await
    }

    async fn ask_within(
        &self,
        identity: &Identity,
        range: Range<u64>,
        attempts: &mut Attempts<'_>,
        pulse: &Pulse,
    ) -> Result<Option<Answer>> {
        loop {
            let failure = match self.service.get(&self.path, Some(GetRange::Bounded(range.clone()))).await {
                Ok(answer) if !answer.identity.agrees_with(identity) => return Ok(None),
                Ok(answer) if answer.rest.contains(&range.start) => {
                    if attempts.is_first() {
                        pulse.beat();
                    }
                    return Ok(Some(answer));
                }
                Ok(_) => Failure::Passing("the server sent other bytes than those asked for".into()),
                Err(failure) if failure.is_absence() || failure.status() == Some(416) => return Ok(None),
                Err(failure) => failure,
            };
            attempts.after(failure).await?;
        }
    }

    /// Fills `into` from `offset`, starting with `answer` if that holds the first byte. Gives back the last answer.
    pub async fn fill(
        &self,
        identity: &Identity,
        mut answer: Option<Answer>,
        offset: u64,
        into: &Region,
        pulse: &Pulse,
    ) -> Result<Option<Answer>> {
        let (mut wanted, mut attempts) = (offset..offset + into.len() as u64, self.attempts());
        // Only one silence is cut short, so that a server which is merely slow gets all of the timeout.
        let mut patience = if self.service.config.policy.attempts > 1 { self.patience() } else { Duration::MAX };
        while !wanted.is_empty() {
            let mut current = match answer.take().filter(|answer| answer.rest.contains(&wanted.start)) {
                Some(answer) => answer,
                None => (self.ask_within(identity, wanted.clone(), &mut attempts, pulse).await?)
                    .ok_or_else(|| error!(Io, "it was written to while it was being read"))?,
            };
            let failure = loop {
                if wanted.is_empty() || current.rest.is_empty() {
                    break None;
                }
                let start = current.rest.start;
                let bytes = match tokio::time::timeout(patience, current.next(wanted.end)).await {
                    Ok(Ok(Some(bytes))) => bytes,
                    Ok(Ok(None)) => break Some(Failure::Passing("the server's answer was cut short".into())),
                    Ok(Err(cause)) => break Some(self.service.broken(&cause)),
                    Err(_) => {
                        patience = Duration::MAX;
                        break Some(Failure::Passing("the server fell silent".into()));
                    }
                };
                pulse.beat();
                // A server that ignores `Range` starts before what is wanted.
                if let Some(new) = bytes.get((wanted.start - start) as usize..).filter(|new| !new.is_empty()) {
                    // SAFETY: the region is this read's alone.
                    unsafe { into.part((wanted.start - offset) as usize, new.len()) }.copy_from_slice(new);
                    (wanted.start, attempts) = (current.rest.start, self.attempts());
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

    /// Reads an answer that does not say its length to its end. Gives the object's identity, and its bytes if there
    /// are no more than `keep`; or `None` if it has vanished.
    pub async fn measure(
        &self,
        mut answer: Answer,
        keep: u64,
        pulse: &Pulse,
    ) -> Result<Option<(Identity, Option<Vec<u8>>)>> {
        let (mut kept, mut attempts) = (Some(Vec::new()), self.attempts());
        loop {
            let failure = match answer.next(u64::MAX).await {
                Ok(Some(_)) if answer.rest.start > limits::UNSIZED_BYTES => {
                    let limit = limits::UNSIZED_BYTES >> 30;
                    bail!(Limit, "the server does not say how long it is, and it passes the limit of {limit} GiB")
                }
                Ok(Some(bytes)) => {
                    pulse.beat();
                    kept = kept.filter(|_| answer.rest.start <= keep);
                    kept.iter_mut().for_each(|kept| kept.extend_from_slice(&bytes));
                    continue;
                }
                Ok(None) => {
                    answer.identity.len = Some(answer.rest.start);
                    return Ok(Some((answer.identity, kept)));
                }
                Err(cause) => self.service.broken(&cause),
            };
            attempts.after(failure).await?;
            let Some(again) = self.first(FirstRead::Whole, pulse).await? else { return Ok(None) };
            (answer, kept) = (again, Some(Vec::new()));
        }
    }
}
