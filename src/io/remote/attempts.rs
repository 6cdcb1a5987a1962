//! Retrying one request: waiting for the throttle, pausing between attempts, and giving up.

use std::{
    hash::{BuildHasher, RandomState},
    pin::pin,
    time::{Duration, Instant},
};

use futures_util::future::select;
use tokio::{
    sync::SemaphorePermit,
    time::{sleep, timeout},
};

use super::{
    failure::Failure,
    network::Heartbeat,
    policy::{Policy, backoff},
    throttle::Throttle,
};
use crate::error::Result;

/// A refused request's time for retrying starts afresh if the store has served others meanwhile, since that is
/// throttling and no outage. It does so at most this often, so that a key which is always refused fails in the end.
const FRESH_STARTS: u32 = 32;

/// The state of a request's attempts since it last made progress.
pub struct Attempts<'a> {
    policy: &'a Policy,
    throttle: &'a Throttle,
    heartbeat: &'a Heartbeat,
    failures: u32,
    failures_outside_outages: u32,
    /// The pauses since the last fresh start, and when that was.
    pauses: u32,
    started: Instant,
    fresh_starts: u32,
    /// When the job was last told that the request is alive.
    alive: Instant,
    /// How many requests the store had served at the last failure.
    served: u64,
}

impl<'a> Attempts<'a> {
    pub fn new(policy: &'a Policy, throttle: &'a Throttle, heartbeat: &'a Heartbeat) -> Self {
        let now = Instant::now();
        Self {
            policy,
            throttle,
            heartbeat,
            failures: 0,
            failures_outside_outages: 0,
            pauses: 0,
            started: now,
            fresh_starts: 0,
            alive: now,
            served: throttle.served(),
        }
    }

    pub fn is_first(&self) -> bool {
        self.failures == 0
    }

    /// Returns how often a waiting request tells its job that it is alive.
    fn tick(&self) -> Duration {
        self.policy.silence_limit() / 4
    }

    /// Makes one attempt when the throttle allows it. If `request` stays silent, it is made again meanwhile.
    pub async fn make<T, F: Future<Output = Result<T, Failure>>>(
        &mut self,
        request: impl Fn() -> F,
    ) -> Result<T, Failure> {
        let place = self.wait_for_place().await?;
        let outcome = hedged(self.policy.hedge_delay(), request(), &request).await;
        match &outcome {
            Err(failure) if self.policy.is_refusal(failure) => self.throttle.count_refused(place, failure, self.tick()),
            Ok(_) | Err(Failure::Status { .. }) => self.throttle.count_served(),
            Err(_) => {}
        }
        outcome
    }

    /// Waits for a place in the throttle's window. Time behind requests that are served does not count as time spent
    /// retrying, but time behind refused ones does.
    async fn wait_for_place(&mut self) -> Result<SemaphorePermit<'a>> {
        let throttle = self.throttle;
        let mut place = pin!(throttle.place());
        let mut served = throttle.served();
        let mut refused = 0;
        let mut excused_until = Instant::now();
        loop {
            let outcome = timeout(self.tick(), &mut place).await;
            if served != throttle.served() {
                served = throttle.served();
                self.started += std::mem::replace(&mut excused_until, Instant::now()).elapsed();
                self.show_life();
            }
            if let Ok(place) = outcome {
                return Ok(place);
            }
            if let Some((count, failure)) = throttle.refusals().filter(|(count, _)| *count != refused) {
                if self.started.elapsed() >= self.policy.retry_time(true) {
                    return Err(failure.into_error(self.failures, self.started.elapsed()));
                }
                refused = count;
                self.show_life();
            }
        }
    }

    fn show_life(&mut self) {
        self.alive = Instant::now();
        self.heartbeat.beat();
    }

    /// Pauses before the next attempt, or gives up with the failure as the error.
    pub async fn after(&mut self, failure: Failure) -> Result<()> {
        let is_refusal = self.policy.is_refusal(&failure);
        let is_outage = is_refusal && self.throttle.has_answered();
        self.failures += 1;
        self.failures_outside_outages += u32::from(!is_outage);
        let others_were_served = std::mem::replace(&mut self.served, self.throttle.served()) != self.served;
        if is_outage && others_were_served && self.policy.attempts.is_none() && self.fresh_starts < FRESH_STARTS {
            self.fresh_starts += 1;
            self.pauses = 0;
            self.started = Instant::now();
        }
        let spent = if is_outage { self.started } else { self.alive }.elapsed();
        let left = self.policy.retry_time(is_outage).saturating_sub(spent);
        let asked = failure.retry_after().unwrap_or_default();
        let may_pass = is_refusal || matches!(failure, Failure::Passing(_));
        if !(may_pass && asked < left && self.policy.allows_attempt(self.failures, self.failures_outside_outages)) {
            return Err(failure.into_error(self.failures, self.started.elapsed()));
        }
        // The pause is a random half to all of the backoff, so that requests which failed together do not return
        // together.
        let share = 0.5 + (RandomState::new().hash_one(()) % 512) as f64 / 1024.0;
        let mut pause = backoff(self.pauses).mul_f64(share).clamp(asked, left);
        self.pauses += 1;
        tracing::debug!(attempt = self.failures, ?pause, "trying again: {failure}");
        while !pause.is_zero() {
            if is_outage {
                self.show_life();
            }
            let step = pause.min(self.tick().max(Duration::from_millis(1)));
            sleep(step).await;
            pause -= step;
        }
        Ok(())
    }
}

/// Returns the outcome of `first`, or of `another` attempt that races it once it has taken `delay`.
///
/// The first attempt is never dropped, so a server that is merely slow gets all of the timeout. A racing attempt that
/// stays silent is replaced by one that has twice as long, so there are never more than two connections.
pub async fn hedged<T, F: Future<Output = T>>(
    delay: Duration,
    first: impl Future<Output = T>,
    another: impl Fn() -> F,
) -> T {
    let mut first = pin!(first);
    if let Ok(outcome) = timeout(delay, &mut first).await {
        return outcome;
    }
    let others = Box::pin(async move {
        let mut allowed = delay;
        loop {
            match timeout(allowed, another()).await {
                Ok(outcome) => return outcome,
                Err(_) => allowed = allowed.saturating_mul(2),
            }
        }
    });
    select(first, others).await.factor_first().0
}
