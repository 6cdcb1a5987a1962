//! Cuts a stream of JSON into the members of its objects, so that a set of gigabytes is never in memory as text.
//!
//! The scanner only finds where each value ends. Values are parsed by `serde_json`, or kept as they are written, which
//! lets metadata hold the bare `NaN` that Python writes.

use std::{borrow::Cow, io::Read};

use crate::{
    error::{Error, Result, bail, error},
    limits,
};

/// The bytes that are taken from the input at once.
const WINDOW_BYTES: u64 = 256 << 10;

pub struct Scanner<R> {
    input: R,
    window: Vec<u8>,
    /// The position of the next byte in `window`.
    at: usize,
    /// The count of bytes before `window`.
    passed: u64,
}

impl<R: Read> Scanner<R> {
    pub fn new(input: R) -> Self {
        Self { input, window: Vec::new(), at: 0, passed: 0 }
    }

    /// Calls `member` with each key of the object that comes next. It must take that key's value from the scanner.
    pub fn members(&mut self, mut member: impl FnMut(&mut Self, &str) -> Result<()>) -> Result<()> {
        self.take(b"{")?;
        if self.peek()? == Some(b'}') {
            return self.take(b"}").map(drop);
        }
        loop {
            let key = string(self.value()?).map(Cow::into_owned).ok_or_else(|| self.unexpected("a key"))?;
            self.take(b":")?;
            member(self, &key)?;
            if self.take(b",}")? == b'}' {
                return Ok(());
            }
        }
    }

    /// Takes the value that comes next, as it is written.
    pub fn value(&mut self) -> Result<&[u8]> {
        self.peek()?;
        let mut depth = 0usize;
        let mut in_string = false;
        let mut len = 0;
        loop {
            let text = &self.window[self.at..];
            while let Some(&byte) = text.get(len) {
                match byte {
                    b'\\' if in_string => len += 1,
                    b'"' => in_string = !in_string,
                    _ if in_string => {
                        len += text[len + 1..].iter().take_while(|byte| !matches!(byte, b'"' | b'\\')).count();
                    }
                    b',' | b':' | b']' | b'}' if depth == 0 => {
                        self.at += len;
                        return Ok(self.window[self.at - len..self.at].trim_ascii_end());
                    }
                    b'[' | b'{' => depth += 1,
                    b']' | b'}' => depth -= 1,
                    _ => {}
                }
                len += 1;
            }
            if len as u64 > limits::METADATA_BYTES {
                bail!(Limit, "one of its values is past the limit of {} MiB", limits::METADATA_BYTES >> 20);
            }
            if !self.read_more()? {
                bail!(Metadata, "its JSON is cut short after {} bytes", self.window.len() as u64 + self.passed);
            }
        }
    }

    /// The next byte that is no white space or part of a byte-order mark, or `None` at the end of the input.
    pub fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            match self.window.get(self.at).copied() {
                Some(b' ' | b'\t' | b'\r' | b'\n' | 0xef | 0xbb | 0xbf) => self.at += 1,
                Some(byte) => return Ok(Some(byte)),
                None if self.read_more()? => {}
                None => return Ok(None),
            }
        }
    }

    /// Fails unless the input has ended.
    pub fn end(&mut self) -> Result<()> {
        self.peek()?.map_or(Ok(()), |_| Err(self.unexpected("the end")))
    }

    /// Takes the next byte, which must be one of `expected`.
    fn take(&mut self, expected: &[u8]) -> Result<u8> {
        let byte = self.peek()?.filter(|byte| expected.contains(byte));
        let byte = byte.ok_or_else(|| self.unexpected(&format!("one of `{}`", expected.escape_ascii())))?;
        self.at += 1;
        Ok(byte)
    }

    fn unexpected(&self, expected: &str) -> Error {
        error!(Metadata, "it is not valid JSON: expected {expected} at byte {}", self.passed + self.at as u64)
    }

    /// Drops what has been taken from the window and extends it. Gives whether the input had more.
    fn read_more(&mut self) -> Result<bool> {
        self.passed += self.at as u64;
        self.window.drain(..std::mem::take(&mut self.at));
        if self.passed > limits::REFERENCE_JSON_BYTES {
            bail!(Limit, "its JSON is past the limit of {} GiB", limits::REFERENCE_JSON_BYTES >> 30);
        }
        let count = (&mut self.input).take(WINDOW_BYTES).read_to_end(&mut self.window);
        Ok(count.map_err(|cause| error!(Corrupt, "it does not decompress: {cause}").caused_by(cause))? > 0)
    }
}

/// The text of a JSON string, if `value` is one.
pub fn string(value: &[u8]) -> Option<Cow<'_, str>> {
    let inner = value.strip_prefix(b"\"")?.strip_suffix(b"\"")?;
    if !inner.iter().any(|byte| matches!(byte, b'\\' | b'"')) {
        return std::str::from_utf8(inner).ok().map(Cow::Borrowed);
    }
    // kerchunk escapes every slash, and so every key. Those escapes are undone here, at a fraction of a parser's cost.
    let mut text = Vec::with_capacity(inner.len());
    for (at, &byte) in inner.iter().enumerate() {
        match byte {
            b'\\' if inner.get(at + 1) == Some(&b'/') => {}
            b'\\' | b'"' => return serde_json::from_slice(value).ok().map(Cow::Owned),
            _ => text.push(byte),
        }
    }
    String::from_utf8(text).ok().map(Cow::Owned)
}
