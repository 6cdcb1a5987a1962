//! The throttle, which slows the requests to a store that refuses some of them.
//!
//! A request needs a place in a window until its answer begins. Each refusal takes a place away, and every few answers
//! give one back. So the window stays wide under sporadic errors, and otherwise settles where most requests are served.
//! The last place is never taken away, but stays empty for a while after each refusal.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::sync::{Semaphore, SemaphorePermit};

use super::{failure::Failure, network::REQUESTS, policy::backoff};
use crate::runtime::{PerProcess, lock};

/// A store that refuses nothing has this many places, which is as many as the process may have requests.
const WIDEST: usize = 2 * REQUESTS;

/// The window settles where one request is refused for so many that are served.
const SERVED_PER_PLACE: u64 = 4;

/// The longest time that the last place stays empty.
const LONGEST_REST: Duration = Duration::from_secs(1);

/// How a store has treated its requests, and how many it is sent at once.
#[derive(Default)]
pub struct Throttle {
    has_answered: AtomicBool,
    window: PerProcess<Arc<Window>>,
}

struct Window {
    places: Semaphore,
    served: AtomicU64,
    state: Mutex<WindowState>,
}

#[derive(Default)]
struct WindowState {
    /// The places that refusals have taken away.
    withdrawn: usize,
    /// How often the last place has rested since a request was served.
    rests: u32,
    /// How many requests were refused since one was served, and the last of those refusals.
    refusal: Option<(u64, Failure)>,
}

impl Throttle {
    fn window(&self) -> &Arc<Window> {
        let wide = || Window { places: Semaphore::new(WIDEST), served: AtomicU64::new(0), state: Mutex::default() };
        self.window.get_or(|| Arc::new(wide()))
    }

    /// Returns whether the store has shown that it exists, so that its refusals are an outage and not a wrong address.
    pub fn has_answered(&self) -> bool {
        self.has_answered.load(Relaxed)
    }

    /// Returns how many requests the store has served.
    pub fn served(&self) -> u64 {
        self.window().served.load(Relaxed)
    }

    /// Returns how many requests the store has refused since it last served one, and the last of those refusals.
    pub fn refusals(&self) -> Option<(u64, Failure)> {
        lock(&self.window().state).refusal.clone()
    }

    /// Waits for a place in the window. Requests get theirs in the order of asking.
    pub async fn place(&self) -> SemaphorePermit<'_> {
        self.window().places.acquire().await.expect("the semaphore is never closed")
    }

    /// Counts an answer that needs no other attempt, whatever its status.
    pub fn count_served(&self) {
        self.has_answered.store(true, Relaxed);
        let window = self.window();
        let served = window.served.fetch_add(1, Relaxed) + 1;
        let mut state = lock(&window.state);
        state.rests = 0;
        state.refusal = None;
        if state.withdrawn > 0 && served.is_multiple_of(SERVED_PER_PLACE) {
            state.withdrawn -= 1;
            window.places.add_permits(1);
        }
    }

    /// Counts the refusal of the request that had `place`. The last place rests for no longer than `longest_rest`.
    /// This must be called on the network's threads.
    pub fn count_refused(&self, place: SemaphorePermit<'_>, failure: &Failure, longest_rest: Duration) {
        self.has_answered.fetch_or(failure.is_throttling(), Relaxed);
        place.forget();
        let window = self.window().clone();
        let mut state = lock(&window.state);
        let earlier = state.refusal.as_ref().map_or(0, |(count, _)| *count);
        state.refusal = Some((earlier + 1, failure.clone()));
        if state.withdrawn + 1 < WIDEST {
            state.withdrawn += 1;
            return;
        }
        let rest = (backoff(state.rests) / 2).min(LONGEST_REST).min(longest_rest);
        state.rests = state.rests.saturating_add(1);
        drop(state);
        tokio::spawn(async move {
            tokio::time::sleep(rest).await;
            window.places.add_permits(1);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_narrows_only_under_frequent_refusals_and_widens_again() {
        let throttle = Throttle::default();
        let places_after = async |requests: usize, refused_one_in: usize| {
            for number in 1..=requests {
                let place = throttle.place().await;
                match number % refused_one_in {
                    0 => throttle.count_refused(place, &Failure::Unreachable(String::new()), Duration::ZERO),
                    _ => throttle.count_served(),
                }
            }
            let _place = throttle.place().await;
            throttle.window().places.available_permits() + 1
        };
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            assert!(places_after(10_000, 10).await >= WIDEST - 1);
            assert_eq!(places_after(WIDEST + 10, 1).await, 1);
            assert_eq!(places_after(10_000, usize::MAX).await, WIDEST);
        });
    }
}
