//! A fair limit on how many bytes are in use at once.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Bytes are counted in pages, which lets the semaphore's 32 bits reach 16 TiB.
const UNIT: u64 = 4096;

/// A task must not wait for a lease while it holds one of the same budget.
#[derive(Debug)]
pub struct Budget {
    free: Arc<Semaphore>,
    units: u32,
}

/// Bytes of a [`Budget`], which return to it when this is dropped.
#[derive(Debug)]
pub struct Lease {
    _permit: OwnedSemaphorePermit,
}

impl Budget {
    pub fn new(bytes: u64) -> Self {
        let units = (bytes / UNIT).clamp(1, u32::MAX.into()) as u32;
        Self { free: Arc::new(Semaphore::new(units as usize)), units }
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.units) * UNIT
    }

    fn units(&self, bytes: u64) -> u32 {
        bytes.div_ceil(UNIT).min(self.units.into()) as u32
    }

    /// As [`Self::lease`], if that needs no waiting.
    pub fn try_lease(&self, bytes: u64) -> Option<Lease> {
        self.free.clone().try_acquire_many_owned(self.units(bytes)).ok().map(|_permit| Lease { _permit })
    }

    /// Waits its turn for `bytes`. More than the whole budget takes all of it, and so runs alone.
    pub async fn lease(&self, bytes: u64) -> Lease {
        let units = self.units(bytes);
        Lease { _permit: self.free.clone().acquire_many_owned(units).await.expect("the semaphore is never closed") }
    }
}
