//! Runs a future on a thread that may not depend on the pool of compute threads.

use std::{
    pin::pin,
    sync::{Arc, mpsc},
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

/// How often a waiting thread wakes to check for a timeout or an interrupt.
pub(super) const TICK: Duration = Duration::from_millis(50);

struct Signal(mpsc::Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// Polls `future` until it is ready. Before each poll, `keeps_waiting` is given the time since the future was last
/// woken, and if it returns false the future is dropped. That time is counted in ticks, so it stands still while the
/// process is suspended.
pub(super) fn block_on<T>(
    future: impl Future<Output = T>,
    mut keeps_waiting: impl FnMut(Duration) -> bool,
) -> Option<T> {
    let (sender, wakes) = mpsc::channel();
    let waker = Waker::from(Arc::new(Signal(sender)));
    let mut future = pin!(future);
    let mut idle = Duration::ZERO;
    while keeps_waiting(idle) {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(value);
        }
        idle = if wakes.recv_timeout(TICK).is_ok() { Duration::ZERO } else { idle + TICK };
    }
    None
}
