//! A fair limit on how many bytes are in use at once.

use std::{pin::pin, sync::Arc};

use futures_util::future::select;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

/// Bytes are counted in pages, which lets the semaphore's 32 bits reach 16 TiB.
const UNIT: u64 = 4096;

/// A number of bytes that tasks lease in turn. A task must not wait for a lease while it holds one of the same budget,
/// unless it got that one by [`Self::reserve`].
#[derive(Debug)]
pub struct Budget {
    free: Arc<Semaphore>,
    units: u32,
    /// How many reservations are held or awaited.
    reservations: watch::Sender<usize>,
    /// The permit for the one lease that may exceed the limit while there are reservations.
    overdraft: Arc<Semaphore>,
}

/// Bytes of a [`Budget`], which return to it when this is dropped.
#[derive(Debug)]
pub struct Lease {
    _permit: OwnedSemaphorePermit,
    _reservation: Option<Reservation>,
}

/// Counts one reservation for as long as it lives.
#[derive(Debug)]
struct Reservation(watch::Sender<usize>);

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

impl Budget {
    pub fn new(bytes: u64) -> Self {
        let units = (bytes / UNIT).clamp(1, u32::MAX.into()) as u32;
        Self {
            free: Arc::new(Semaphore::new(units as usize)),
            units,
            reservations: watch::Sender::new(0),
            overdraft: Arc::new(Semaphore::new(1)),
        }
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.units) * UNIT
    }

    fn units(&self, bytes: u64) -> u32 {
        bytes.div_ceil(UNIT).min(self.units.into()) as u32
    }

    /// Takes a lease if that needs no waiting.
    pub fn try_lease(&self, bytes: u64) -> Option<Lease> {
        let _permit = self.free.clone().try_acquire_many_owned(self.units(bytes)).ok()?;
        Some(Lease { _permit, _reservation: None })
    }

    /// Waits in turn for a lease of `bytes`. A lease of more than the whole budget takes all of it, and so runs alone.
    pub async fn lease(&self, bytes: u64) -> Lease {
        if let Some(lease) = self.try_lease(bytes) {
            return lease;
        }
        let in_turn = acquire(&self.free, self.units(bytes));
        let overdrawn = async {
            drop(self.reservations.subscribe().wait_for(|&count| count > 0).await);
            acquire(&self.overdraft, 1).await
        };
        // The future is boxed, since the tasks that never wait would otherwise carry its size.
        let either = Box::pin(async { select(pin!(in_turn), pin!(overdrawn)).await.factor_first().0 });
        Lease { _permit: either.await, _reservation: None }
    }

    /// Takes a lease for a holder that keeps it while waiting for other things, such as a further lease, or a
    /// descriptor that another task holds while it waits for a lease. To avoid a deadlock, other leases are granted
    /// meanwhile, one at a time, even beyond the limit.
    pub async fn reserve(&self, bytes: u64) -> Lease {
        self.reservations.send_modify(|count| *count += 1);
        let _reservation = Some(Reservation(self.reservations.clone()));
        Lease { _permit: acquire(&self.free, self.units(bytes)).await, _reservation }
    }
}

async fn acquire(semaphore: &Arc<Semaphore>, units: u32) -> OwnedSemaphorePermit {
    semaphore.clone().acquire_many_owned(units).await.expect("the semaphore is never closed")
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn one_lease_at_a_time_passes_a_reservation_and_none_passes_another_lease() {
        let budget = Budget::new(4 * UNIT);
        let reserved = budget.reserve(3 * UNIT).now_or_never().unwrap();
        let overdrawn = budget.lease(2 * UNIT).now_or_never().unwrap();
        assert!(budget.lease(2 * UNIT).now_or_never().is_none());
        assert!(budget.reserve(2 * UNIT).now_or_never().is_none());
        drop((reserved, overdrawn));
        let _whole = budget.lease(4 * UNIT).now_or_never().unwrap();
        assert!(budget.lease(UNIT).now_or_never().is_none());
    }
}
