//! Runs a future on a thread that may not depend on the pool of compute threads.

use std::{
    pin::pin,
    sync::{Arc, mpsc},
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

/// How often a wait looks up.
pub(super) const TICK: Duration = Duration::from_millis(50);

struct Signal(mpsc::Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// Polls `future` until it is ready. Before each poll, `goes_on` is told for how long the future has not been woken,
/// and false drops it. That time counts in ticks, so a suspended process does not add to it.
pub(super) fn block_on<T>(future: impl Future<Output = T>, mut goes_on: impl FnMut(Duration) -> bool) -> Option<T> {
    let (sender, wakes) = mpsc::channel();
    let waker = Waker::from(Arc::new(Signal(sender)));
    let mut future = pin!(future);
    let mut still = Duration::ZERO;
    while goes_on(still) {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(value);
        }
        still = if wakes.recv_timeout(TICK).is_ok() { Duration::ZERO } else { still + TICK };
    }
    None
}
