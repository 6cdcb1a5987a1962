//! The one error type of the crate.

use std::{
    fmt, io,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A store or file is not there, or a chunk is absent under [`Missing::Error`](crate::Missing::Error).
    NotFound,
    /// The system or the server refused access.
    PermissionDenied,
    /// Any other failure of storage or the network.
    Io,
    /// Nothing made progress for as long as the timeout allows.
    Timeout,
    /// Metadata is malformed, or joined stores disagree.
    Metadata,
    /// A stored chunk or shard index is cut, empty or corrupt.
    Corrupt,
    /// The store is valid, but uses something that cannot be read into a tensor.
    Unsupported,
    /// A selection does not fit the array.
    Selection,
    /// No array or dimension has this name.
    UnknownName,
    /// An argument is invalid, or the handle is closed.
    InvalidArgument,
    /// A stated limit was passed.
    Limit,
    /// Host or device memory ran out.
    OutOfMemory,
    /// A GPU, its driver or one of its libraries is missing or failed.
    Device,
    /// The work was cancelled or interrupted.
    Interrupted,
    /// A bug in this crate or in a library that it calls.
    Internal,
}

/// A failure, with the store and the chunk key that it concerns.
///
/// Its message is complete by itself. Where the system or another library reported the failure, that error is also
/// kept as its [`source`](std::error::Error::source).
///
/// ```
/// use zarrdirect::ErrorKind;
///
/// let error = zarrdirect::open("no/such/store.zarr").unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::NotFound);
/// assert!(error.to_string().contains("no/such/store.zarr"));
/// ```
#[derive(Debug, Clone)]
pub struct Error(Arc<Details>);

// An error is never changed once it is shared, so a panic cannot leave its source half-written.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

#[derive(Debug, Clone)]
struct Details {
    kind: ErrorKind,
    cause: String,
    store: Option<String>,
    key: Option<String>,
    os_code: Option<i32>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error of this kind, whose message is `cause`.
    #[cold]
    pub fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, cause: cause.into(), store: None, key: None, os_code: None, source: None }))
    }

    /// Keeps the error that led to this one, as its [`source`](std::error::Error::source). The message is unchanged.
    #[cold]
    #[must_use]
    pub fn caused_by(mut self, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Arc::make_mut(&mut self.0).source = Some(source.into().into());
        self
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The path or URL of the store, where the error concerns one.
    pub fn store(&self) -> Option<&str> {
        self.0.store.as_deref()
    }

    /// The key of the chunk or metadata document within the store, where the error concerns one.
    pub fn key(&self) -> Option<&str> {
        self.0.key.as_deref()
    }

    /// The operating system's error number, where it reported the failure.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.os_code
    }

    /// Names the store and the key in the error, unless a lower layer already did. An empty key is left out.
    #[cold]
    pub(crate) fn at(mut self, store: &str, key: &str) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.store.get_or_insert_with(|| store.to_owned());
        if !key.is_empty() {
            details.key.get_or_insert_with(|| key.to_owned());
        }
        self
    }

    /// Puts `part` before the cause, to say which part of the store or the key it concerns.
    #[cold]
    pub(crate) fn within(mut self, part: impl fmt::Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.cause = format!("{part}: {}", details.cause);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for name in [&self.0.store, &self.0.key].into_iter().flatten() {
            write!(f, "{}: ", Printable(name))?;
        }
        Printable(&self.0.cause).fmt(f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            io::ErrorKind::PermissionDenied => ErrorKind::PermissionDenied,
            io::ErrorKind::TimedOut => ErrorKind::Timeout,
            io::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            _ => ErrorKind::Io,
        };
        let os_code = error.raw_os_error();
        let cause = error.to_string();
        Self(Arc::new(Details { kind, cause, store: None, key: None, os_code, source: Some(Arc::new(error)) }))
    }
}

/// Shows text with its control characters escaped, so that a name from a store cannot drive a terminal.
pub(crate) struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| if is_control(c) { c.escape_default().fmt(f) } else { c.fmt(f) })
    }
}

/// Whether a character controls a terminal, breaks the line, or reorders the text around it.
pub(crate) fn is_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Makes an [`Error`] of the named kind from a format string.
macro_rules! error {
    ($kind:ident, $($cause:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($cause)+))
    };
}

/// Returns an [`Error`] of the named kind.
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error::error!($($error)+))
    };
}

pub(crate) use {bail, error};
