//! The retry policy: which failures are retried, how often and for how long.

use std::time::Duration;

use super::failure::Failure;

/// The pause after a first failure. It doubles with each further one, up to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// A request gets this many attempts, unless the store has an outage. With the pauses they take about 15 seconds.
const ATTEMPTS: u32 = 10;

/// How long an outage is retried, unless the timeout is shorter than the default one.
const OUTAGE: Duration = Duration::from_secs(150);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// A connection that is silent for this long, or for a third of the timeout, is taken to be lost.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);

/// The retry settings of a store. An *outage* is a run of refusals from a store that has answered before.
#[derive(Clone)]
pub struct Policy {
    /// The most requests in a row that bring no new byte, if the caller chose a number.
    pub attempts: Option<u32>,
    /// The statuses worth another attempt, if not the usual ones.
    pub statuses: Option<Vec<u16>>,
    /// How long a job may make no progress.
    pub timeout: Duration,
    /// How long an outage is retried, or `None` if a short timeout bounds that too.
    pub outage: Option<Duration>,
}

impl Policy {
    pub fn new(timeout: Duration) -> Self {
        Self { attempts: None, statuses: None, timeout, outage: (timeout >= DEFAULT_TIMEOUT).then_some(OUTAGE) }
    }

    /// Returns how long a connection may be silent before it is taken to be lost.
    pub fn silence_limit(&self) -> Duration {
        LONGEST_SILENCE.min(self.timeout / 3)
    }

    /// Returns how long a request may be silent before another races it.
    pub fn hedge_delay(&self) -> Duration {
        if self.attempts == Some(1) { Duration::MAX } else { self.silence_limit() }
    }

    /// Returns whether the store turned the request away for now, because it is busy or down.
    pub fn is_refusal(&self, failure: &Failure) -> bool {
        match (failure, &self.statuses) {
            (Failure::Status { status, .. }, Some(statuses)) => statuses.contains(&status.as_u16()),
            (Failure::Status { status, .. }, None) => matches!(status.as_u16(), 408 | 429 | 500 | 502..=504 | 506..),
            (Failure::Unreachable(_), _) => true,
            (Failure::Passing(_) | Failure::Lasting(_), _) => false,
        }
    }

    /// Returns whether another attempt may follow so many `failures`, of which `outside_outages` were no part of an
    /// outage.
    pub fn allows_attempt(&self, failures: u32, outside_outages: u32) -> bool {
        self.attempts.map_or(outside_outages < ATTEMPTS, |most| failures < most)
    }

    /// Returns how long a request is retried. Outside an outage that is less than the job's timeout, whose error would
    /// hide the cause.
    pub fn retry_time(&self, is_outage: bool) -> Duration {
        let within_timeout = self.timeout - self.timeout / 8;
        match self.outage.filter(|_| is_outage) {
            Some(outage) if self.attempts.is_some() => outage.max(within_timeout),
            Some(outage) => outage,
            None => within_timeout,
        }
    }
}

/// Returns the pause that follows so many earlier ones in a row.
pub fn backoff(earlier_pauses: u32) -> Duration {
    LONGEST_PAUSE.min(FIRST_PAUSE * (1 << earlier_pauses.min(16)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_outlasts_the_timeout_unless_that_was_shortened() {
        let seconds = |timeout, is_outage| Policy::new(Duration::from_secs(timeout)).retry_time(is_outage).as_secs();
        assert_eq!([8, 60, 600, u64::MAX].map(|timeout| seconds(timeout, true)), [7, 150, 150, 150]);
        assert_eq!([8, 60].map(|timeout| seconds(timeout, false)), [7, 52]);
    }

    #[test]
    fn only_a_chosen_number_of_attempts_cuts_an_outage_short() {
        let usual = Policy::new(DEFAULT_TIMEOUT);
        assert!(usual.allows_attempt(1000, 9) && !usual.allows_attempt(10, 10));
        let chosen = Policy { attempts: Some(3), ..usual };
        assert!(chosen.allows_attempt(2, 0) && !chosen.allows_attempt(3, 0));
    }
}
