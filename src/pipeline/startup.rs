//! Starts each device once, and checks each of its features once, before the first read that uses it.
//!
//! A kernel that faults ends the process's use of the GPU, the trainer's too. So a decoder that no read needs never runs.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use super::self_check::{self, Depth};
use crate::{
    cuda::{Context, guard_exit},
    error::Result,
    gpu::{Feature, Gpu, Outcome},
    runtime::{PerProcess, lock, warn},
};

/// The least time that each step of starting a device is given, since it includes the driver's first compilation.
const START_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Slot {
    gpu: OnceLock<&'static Gpu>,
    /// Held while the kernels load, and while a feature is checked.
    turn: Mutex<()>,
}

fn slot(ordinal: u32) -> Arc<Slot> {
    static SLOTS: PerProcess<Mutex<BTreeMap<u32, Arc<Slot>>>> = PerProcess::new();
    lock(SLOTS.get()).entry(ordinal).or_default().clone()
}

/// The device, if it has been started.
pub fn started_gpu(ordinal: u32) -> Option<&'static Gpu> {
    slot(ordinal).gpu.get().copied().filter(|gpu| gpu.health.outcome(Feature::Assembly).is_some())
}

/// The first call loads the kernels and checks the one that every read uses. That blocks and waits for all work on
/// the device, so it is best made on the caller's thread. After an error the next call tries again.
pub fn start_gpu(ordinal: u32, timeout: Duration) -> Result<&'static Gpu> {
    if let Some(gpu) = started_gpu(ordinal) {
        return Ok(gpu);
    }
    let context = Context::get(ordinal)?;
    let slot = slot(ordinal);
    let turn = lock(&slot.turn);
    let gpu = match slot.gpu.get() {
        Some(&gpu) => gpu,
        None => {
            let loaded = Gpu::load(context, timeout.max(START_TIMEOUT))?;
            *slot.gpu.get_or_init(|| Box::leak(Box::new(loaded)))
        }
    };
    drop(turn);
    check_once(gpu, Feature::Assembly, timeout).map(|_| gpu)
}

/// The outcome of a feature's short check, which runs the first time. It blocks. An error condemns nothing.
pub fn check_once(gpu: &'static Gpu, feature: Feature, timeout: Duration) -> Result<&'static Outcome> {
    let ordinal = gpu.context.ordinal();
    let slot = slot(ordinal);
    let _turn = lock(&slot.turn);
    if let Some(outcome) = gpu.health.outcome(feature) {
        return Ok(outcome);
    }
    let outcome = self_check::run(gpu, feature, Depth::Short, timeout.max(START_TIMEOUT))?;
    // The check may have started nvCOMP.
    guard_exit();
    if let Outcome::Failed(cause) = &outcome {
        warn(format!(
            "{feature} failed its self-check on cuda:{ordinal}, and is switched off: {cause}; \
                 please report this with the output of `zarrdirect doctor`"
        ));
    }
    Ok(gpu.health.record(feature, outcome))
}

/// Starts a device, and checks every feature with every encoding and on larger arrays.
pub fn long_check(ordinal: u32, timeout: Duration) -> Result<Vec<(Feature, Outcome)>> {
    let gpu = start_gpu(ordinal, timeout)?;
    let outcome = |feature| match check_once(gpu, feature, timeout)? {
        Outcome::Passed => self_check::run(gpu, feature, Depth::Long, timeout),
        known => Ok(known.clone()),
    };
    Feature::all().map(|feature| Ok((feature, outcome(feature)?))).collect()
}
