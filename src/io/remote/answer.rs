//! A server's answer to a request for bytes: what it says of the object, and its body as it arrives.

use std::{ops::Range, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use http::{
    HeaderMap, HeaderName, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_RANGE, DATE, ETAG, LAST_MODIFIED},
};
use object_store::client::{HttpError, HttpResponse};

use super::{failure::Failure, network::Permit};
use crate::{error::error, io::Version};

/// The unwanted rest of a body is read, to keep its connection, if it is no longer and no slower than this.
const DRAIN: (u64, Duration) = (1 << 20, Duration::from_secs(1));

/// What tells one content of an object from another.
#[derive(Clone, Default)]
pub struct Identity {
    /// `None` where the server does not say.
    pub len: Option<u64>,
    tag: Option<String>,
    modified: Option<String>,
    /// Whether it was written in the second of the answer. A tag made from that time could outlive a second write.
    young: bool,
}

impl Identity {
    pub fn version(&self) -> Option<Version> {
        let strong = self.tag.as_ref().filter(|tag| !tag.starts_with("W/") && !self.young)?;
        Some(Version::of((strong, self.len)))
    }

    /// Whether the two may be of the same content.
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
    /// The bytes of the object that are still to come. If the server does not say where they end, nowhere.
    pub rest: Range<u64>,
    arrived: Bytes,
    body: BoxStream<'static, Result<Bytes, HttpError>>,
}

pub fn header(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// The range and the object's length in `bytes 0-9/100`.
fn content_range(text: &str) -> Option<(Range<u64>, u64)> {
    let (range, len) = text.trim().strip_prefix("bytes")?.trim_start_matches([' ', '=']).split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let (first, last, len): (u64, u64, u64) = (first.parse().ok()?, last.parse().ok()?, len.parse().ok()?);
    (first <= last && last < len).then(|| (first..last + 1, len))
}

impl Answer {
    /// Takes a response whose status is 200 or 206.
    pub fn new(response: HttpResponse) -> Result<Self, Failure> {
        let (headers, partial) = (response.headers(), response.status() == StatusCode::PARTIAL_CONTENT);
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
        Ok(Self { identity, partial, rest, arrived: Bytes::new(), body: response.into_body().bytes_stream() })
    }

    /// The next bytes, up to the object's byte `end`; or `None` where the body ends.
    pub async fn next(&mut self, end: u64) -> Result<Option<Bytes>, HttpError> {
        while self.arrived.is_empty() && !self.rest.is_empty() {
            match self.body.next().await {
                Some(bytes) => self.arrived = bytes?,
                None => return Ok(None),
            }
        }
        let count = (end.min(self.rest.end) - self.rest.start).min(self.arrived.len() as u64);
        self.rest.start += count;
        Ok((count > 0).then(|| self.arrived.split_to(count as usize)))
    }

    /// Lets go of the answer. It must be called on the network's threads.
    pub fn release(mut self, permit: Permit) {
        if (1..=DRAIN.0).contains(&(self.rest.end - self.rest.start)) {
            tokio::spawn(tokio::time::timeout(DRAIN.1, async move {
                while let Ok(Some(_)) = self.next(u64::MAX).await {}
                drop(permit);
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_range_within_its_object_is_understood() {
        assert_eq!(content_range("bytes 0-9/100"), Some((0..10, 100)));
        for text in ["bytes 5-4/100", "bytes 0-100/100", "bytes 0-9/*", "bytes */100", "lines 0-9/100", ""] {
            assert_eq!(content_range(text), None, "{text}");
        }
    }
}
