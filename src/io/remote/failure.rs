//! Why a request failed, and whether and when to try it again.

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    time::{Duration, Instant},
};

use http::StatusCode;

use crate::error::{Error, ErrorKind, Result};

/// The pause after a first failure. It doubles with each further one, up to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// With these pauses, about a quarter of a minute of trying.
const ATTEMPTS: u32 = 10;

/// A connection that is silent for this long, or for a third of the timeout, is taken to be lost.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);

/// How hard a store is tried.
#[derive(Clone)]
pub struct Policy {
    /// Requests in a row that bring no new byte.
    pub attempts: u32,
    /// The statuses worth another attempt, if not the usual ones.
    pub statuses: Option<Vec<u16>>,
    /// How long a job may make no progress.
    pub timeout: Duration,
}

impl Policy {
    pub fn new(timeout: Duration) -> Self {
        Self { attempts: ATTEMPTS, statuses: None, timeout }
    }

    /// How long to wait on a silent connection before trying another.
    pub fn patience(&self) -> Duration {
        LONGEST_SILENCE.min(self.timeout / 3)
    }

    fn is_passing(&self, failure: &Failure) -> bool {
        match (failure, &self.statuses) {
            (Failure::Status { status, .. }, Some(statuses)) => statuses.contains(&status.as_u16()),
            (Failure::Status { status, .. }, None) => matches!(status.as_u16(), 408 | 429 | 500 | 502..=504 | 506..),
            (Failure::Passing(_), _) => true,
            (Failure::Lasting(_), _) => false,
        }
    }
}

/// The failure of one attempt. None of its text holds a credential.
#[derive(Debug, Clone)]
pub enum Failure {
    Status {
        status: StatusCode,
        /// An object store's own word for the cause, such as `NoSuchBucket`.
        code: Option<String>,
        retry_after: Option<Duration>,
    },
    Passing(String),
    Lasting(Error),
}

impl Failure {
    pub fn status(&self) -> Option<u16> {
        if let Self::Status { status, .. } = self { Some(status.as_u16()) } else { None }
    }

    /// Whether the object is not there, in a bucket that is.
    pub fn is_absence(&self) -> bool {
        matches!(self, Self::Status { status: StatusCode::NOT_FOUND, code, .. }
            if !matches!(code.as_deref(), Some("NoSuchBucket" | "ContainerNotFound" | "FilesystemNotFound")))
    }

    fn into_error(self, attempts: u32) -> Error {
        let kind = match (&self, self.status()) {
            (Self::Lasting(error), _) => return error.clone(),
            (_, Some(401 | 403 | 407)) => ErrorKind::PermissionDenied,
            (_, Some(404)) => ErrorKind::NotFound,
            _ => ErrorKind::Io,
        };
        Error::new(kind, if attempts > 1 { format!("{self}, after {attempts} attempts") } else { self.to_string() })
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
            Self::Status { status, code, .. } => {
                write!(f, "the server answered {status}")?;
                code.iter().try_for_each(|code| write!(f, " ({code})"))
            }
            Self::Passing(cause) => f.write_str(cause),
            Self::Lasting(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Failure {}

/// An error and its causes, outermost first.
pub fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |error| match error.downcast_ref::<std::io::Error>() {
        // An I/O error's `source` skips the error that it wraps.
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

/// The failures since a request last made progress.
pub struct Attempts<'a> {
    policy: &'a Policy,
    failed: u32,
    since: Instant,
}

impl<'a> Attempts<'a> {
    pub fn new(policy: &'a Policy) -> Self {
        Self { policy, failed: 0, since: Instant::now() }
    }

    pub fn is_first(&self) -> bool {
        self.failed == 0
    }

    /// Pauses before the next attempt, or gives up. It does so ahead of the job's timeout, which would hide the cause.
    pub async fn after(&mut self, failure: Failure) -> Result<()> {
        self.failed += 1;
        // At random within the upper half, so that requests which failed together do not return together.
        let share = 0.5 + (RandomState::new().hash_one(()) % 512) as f64 / 1024.0;
        let mut pause = LONGEST_PAUSE.min(FIRST_PAUSE * (1 << (self.failed - 1).min(16))).mul_f64(share);
        if let Failure::Status { retry_after: Some(asked), .. } = failure {
            pause = pause.max(asked);
        }
        let in_time = self.since.elapsed().saturating_add(pause) < self.policy.timeout - self.policy.timeout / 8;
        if !(self.policy.is_passing(&failure) && self.failed < self.policy.attempts && in_time) {
            return Err(failure.into_error(self.failed));
        }
        tracing::debug!(attempt = self.failed, ?pause, "trying again: {failure}");
        tokio::time::sleep(pause).await;
        Ok(())
    }
}
