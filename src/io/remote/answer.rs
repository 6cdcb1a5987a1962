//! A server's answer to a request for bytes: what it says of the object, and its body as it arrives.

use std::{
    ops::Range,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use http::{
    StatusCode,
    header::{CONTENT_LENGTH, CONTENT_RANGE, DATE, ETAG, LAST_MODIFIED},
};
use object_store::client::{HttpError, HttpResponse};

use super::{
    failure::Failure,
    headers::{content_range, header, http_date},
    network::Permit,
};
use crate::{error::error, io::Version};

/// The unwanted rest of a body is read, so that its connection can be reused, if it takes no more bytes and time than
/// this.
const DRAIN: (u64, Duration) = (1 << 20, Duration::from_secs(1));

/// A time in seconds takes this many characters in any encoding. A shorter tag counts revisions.
const SHORTEST_TIME: usize = 6;

/// A tag with a longer run of letters and digits than this holds a digest or a finer time than seconds.
const LONGEST_TIME: usize = 13;

/// What a server's headers say to tell one content of an object from another.
#[derive(Clone, Default)]
pub struct Identity {
    /// The object's length, or `None` if the server does not say.
    pub len: Option<u64>,
    tag: Option<String>,
    modified: Option<String>,
    /// Whether the object was written in the same second as the answer. A second write in that second would not change
    /// a tag that is made from the time.
    young: bool,
}

impl Identity {
    pub fn version(&self) -> Option<Version> {
        let may_be_outdated = |tag: &str| self.young && tag.trim_matches('"').len() >= SHORTEST_TIME;
        let strong = self.tag().filter(|tag| !tag.starts_with("W/") && !may_be_outdated(tag))?;
        Some(Version::of((strong, self.len)))
    }

    /// Returns the tag if no other content of this object can ever have it, which the disk cache relies on.
    pub fn lasting_tag(&self) -> Option<&str> {
        let tag = self.tag().filter(|tag| !tag.starts_with("W/") && self.shows_changes())?;
        let is_fine = tag.split(|c: char| !c.is_ascii_alphanumeric()).any(|run| run.len() > LONGEST_TIME);
        (is_fine || self.version().is_some()).then_some(tag)
    }

    pub fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    pub fn modified(&self) -> Option<SystemTime> {
        http_date(self.modified.as_deref()?)
    }

    /// Returns whether a later answer would show that the object was replaced by another of the same length.
    pub fn shows_changes(&self) -> bool {
        // nginx makes its tags from the modification time in whole seconds, and the length.
        let seconds = || Some(self.modified()?.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs());
        let is_of_seconds = |tag: &str| seconds().is_some_and(|seconds| tag.contains(&format!("\"{seconds:x}-")));
        match self.young {
            true => self.tag().is_some_and(|tag| !is_of_seconds(tag)),
            false => self.tag.is_some() || self.modified.is_some(),
        }
    }

    /// Returns whether the two identities may be of the same content.
    pub fn agrees_with(&self, other: &Self) -> bool {
        fn same<T: PartialEq>(a: Option<T>, b: Option<T>) -> Option<bool> {
            Some(a? == b?)
        }
        let [a, b] = [self, other].map(|identity| identity.tag.as_ref().map(|tag| tag.trim_start_matches("W/")));
        same(self.len, other.len) != Some(false)
            && same(a, b).or(same(self.modified.as_ref(), other.modified.as_ref())) != Some(false)
    }
}

pub struct Answer {
    pub identity: Identity,
    /// Whether the body is a range, and not the whole object.
    pub partial: bool,
    /// The bytes of the object that are still to come. The range ends at `u64::MAX` if the server does not say where.
    pub rest: Range<u64>,
    /// Whether a read has taken bytes from this answer.
    pub is_used: bool,
    arrived: Bytes,
    body: BoxStream<'static, Result<Bytes, HttpError>>,
}

impl Answer {
    /// Takes a response whose status is 200 or 206.
    pub fn new(response: HttpResponse) -> Result<Self, Failure> {
        let headers = response.headers();
        let partial = response.status() == StatusCode::PARTIAL_CONTENT;
        let sent = header(headers, CONTENT_LENGTH).and_then(|text| text.parse().ok());
        // Some servers send a range under the status of a whole object.
        let (rest, len) = match header(headers, CONTENT_RANGE).and_then(content_range) {
            Some((range, len)) if sent.is_none_or(|sent| sent == range.end - range.start) => (range, Some(len)),
            None if !partial => (0..sent.unwrap_or(u64::MAX), sent),
            _ if sent == Some(0) && header(headers, CONTENT_RANGE).is_some_and(|text| text.ends_with("/0")) => {
                (0..0, sent)
            }
            _ => {
                return Err(Failure::Passing("the server sent a part that its Content-Range does not describe".into()));
            }
        };
        if len.is_some_and(|len| len > i64::MAX as u64) {
            return Err(error!(Limit, "the server says that it is larger than any file").into());
        }
        let [tag, modified, date] = [ETAG, LAST_MODIFIED, DATE].map(|name| header(headers, name).map(str::to_owned));
        let identity = Identity { len, tag, young: modified.is_some() && modified == date, modified };
        let partial = partial || len.is_some_and(|len| rest != (0..len));
        let body = response.into_body().bytes_stream();
        Ok(Self { identity, partial, rest, is_used: false, arrived: Bytes::new(), body })
    }

    /// Waits until there are bytes to take, or the body has ended.
    pub async fn wait(&mut self) -> Result<(), HttpError> {
        while self.arrived.is_empty()
            && !self.rest.is_empty()
            && let Some(bytes) = self.body.next().await
        {
            self.arrived = bytes?;
        }
        Ok(())
    }

    /// Takes the bytes that have arrived, up to the object's offset `end`, or returns `None` if the body has ended.
    pub fn take(&mut self, end: u64) -> Option<Bytes> {
        let count = (end.min(self.rest.end) - self.rest.start).min(self.arrived.len() as u64);
        self.rest.start += count;
        (count > 0).then(|| self.arrived.split_to(count as usize))
    }

    /// Lets go of the answer, and drains a short rest of it in the background. This must be called on the network's
    /// threads.
    pub fn release(mut self, permit: Permit) {
        if (1..=DRAIN.0).contains(&(self.rest.end - self.rest.start)) {
            tokio::spawn(tokio::time::timeout(DRAIN.1, async move {
                while self.wait().await.is_ok() && self.take(u64::MAX).is_some() {}
                drop(permit);
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_written_this_second_is_trusted_only_if_its_tag_outlives_no_write() {
        let trust = |tag: Option<&str>, young| {
            let modified = Some("Thu, 02 Jan 2020 03:04:05 GMT".to_owned());
            let identity = Identity { len: Some(16), tag: tag.map(str::to_owned), modified, young };
            (identity.version().is_some(), identity.shows_changes())
        };
        assert_eq!([true, false].map(|young| trust(Some("\"5e0d5da5-10\""), young)), [(false, false), (true, true)]);
        assert_eq!([true, false].map(|young| trust(None, young)), [(false, false), (false, true)]);
        assert_eq!(trust(Some("\"9b2cf535f27731c974343645a3985328\""), true), (false, true));
        assert_eq!(trust(Some("\"17\""), true), (true, true));
    }
}
