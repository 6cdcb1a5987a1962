//! The reasons for which one attempt at a request can fail.

use std::{fmt, time::Duration};

use http::StatusCode;

use crate::error::{Error, ErrorKind};

/// The failure of one attempt. None of its text holds a credential.
#[derive(Debug, Clone)]
pub enum Failure {
    Status {
        status: StatusCode,
        /// An object store's own word for the cause, such as `NoSuchBucket`.
        code: Option<String>,
        retry_after: Option<Duration>,
        /// The other origin that answered, if a redirect led to one.
        redirected_to: Option<String>,
    },
    /// The connection was refused, or closed before an answer began.
    Unreachable(String),
    /// Any other failure that another attempt may not meet.
    Passing(String),
    Lasting(Error),
}

impl Failure {
    pub fn status(&self) -> Option<u16> {
        if let Self::Status { status, .. } = self { Some(status.as_u16()) } else { None }
    }

    /// Returns whether the object is absent from a bucket that exists.
    pub fn is_absence(&self) -> bool {
        matches!(self, Self::Status { status: StatusCode::NOT_FOUND, code, .. }
            if !matches!(code.as_deref(), Some("NoSuchBucket" | "ContainerNotFound" | "FilesystemNotFound")))
    }

    /// Returns whether the store itself asks for fewer requests. A bare 503 may come from a proxy in front of a wrong
    /// address.
    pub fn is_throttling(&self) -> bool {
        matches!(self, Self::Status { status, code, .. }
            if *status == StatusCode::TOO_MANY_REQUESTS || matches!(code.as_deref(), Some("SlowDown" | "ServerBusy")))
    }

    pub fn retry_after(&self) -> Option<Duration> {
        if let Self::Status { retry_after, .. } = self { *retry_after } else { None }
    }

    /// Makes the error of a request that was given up after so many `attempts`, and after it had `waited` so long.
    pub fn into_error(self, attempts: u32, waited: Duration) -> Error {
        let kind = match (&self, self.status()) {
            (Self::Lasting(error), _) => return error.clone(),
            (_, Some(401 | 403 | 407)) => ErrorKind::PermissionDenied,
            (_, Some(404)) => ErrorKind::NotFound,
            _ => ErrorKind::Io,
        };
        let effort = match (attempts, waited.as_secs()) {
            (0 | 1, 0) => String::new(),
            (0 | 1, seconds) => format!(", after {seconds} s"),
            (_, 0) => format!(", after {attempts} attempts"),
            (_, seconds) => format!(", after {attempts} attempts in {seconds} s"),
        };
        Error::new(kind, format!("{self}{effort}"))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Lasting(error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status { status, code, redirected_to, .. } => {
                write!(f, "the server answered {status}")?;
                code.iter().try_for_each(|code| write!(f, " ({code})"))?;
                let Some(origin) = redirected_to else { return Ok(()) };
                write!(f, " after a redirect to {origin}, another origin, which is sent no credentials or headers")
            }
            Self::Unreachable(cause) | Self::Passing(cause) => f.write_str(cause),
            Self::Lasting(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Failure {}

/// Returns an error and its causes, outermost first.
pub fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |error| match error.downcast_ref::<std::io::Error>() {
        // An I/O error's `source` skips the error that it wraps.
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}
