//! Starts each device once: loads its kernels, and checks them.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use super::{
    check,
    device::Gpu,
    health::{Feature, Outcome},
};
use crate::{
    cuda::{Context, guard_exit},
    error::Result,
    runtime::{PerProcess, lock},
};

/// The least time that each step of starting a device is given, since it includes the driver's first compilation.
const START_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Slot {
    /// Held while the device starts.
    loaded: Mutex<Option<&'static Gpu>>,
    checked: OnceLock<&'static Gpu>,
}

fn slot(ordinal: u32) -> Arc<Slot> {
    static SLOTS: PerProcess<Mutex<BTreeMap<u32, Arc<Slot>>>> = PerProcess::new();
    lock(SLOTS.get()).entry(ordinal).or_default().clone()
}

impl Gpu {
    /// The device, if it has been started.
    pub fn started(ordinal: u32) -> Option<&'static Self> {
        slot(ordinal).checked.get().copied()
    }

    /// The first call loads the kernels and runs the self-check. That blocks and waits for all work on the device, so
    /// it is best made on the caller's thread. After an error the next call tries again.
    pub fn start(ordinal: u32, timeout: Duration) -> Result<&'static Self> {
        if let Some(gpu) = Self::started(ordinal) {
            return Ok(gpu);
        }
        let (context, slot, timeout) = (Context::get(ordinal)?, slot(ordinal), timeout.max(START_TIMEOUT));
        let mut loaded = lock(&slot.loaded);
        let gpu = match *loaded {
            Some(gpu) => gpu,
            None => *loaded.insert(Box::leak(Box::new(Self::load(context, timeout)?))),
        };
        if gpu.health.get().is_none() {
            let health = check::short_check(gpu, timeout)?;
            // The check has started nvCOMP.
            guard_exit();
            health.warn(ordinal);
            gpu.health.get_or_init(|| health);
        }
        Ok(slot.checked.get_or_init(|| gpu))
    }
}

/// Starts a device, and gives the outcome of its [`check::long_check`].
pub fn long_check(ordinal: u32, timeout: Duration) -> Result<Vec<(Feature, Outcome)>> {
    check::long_check(Gpu::start(ordinal, timeout)?, timeout)
}
