//! Starts each GPU once, and checks each of its features once, before the first read that uses that feature.
//!
//! A kernel that faults ends the whole process's use of the GPU, including the trainer's. So a decoder that no read
//! needs is never run, not even to check it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use super::self_check::{self, CheckDepth};
use crate::{
    cuda::{Context, guard_exit},
    error::Result,
    gpu::{CheckOutcome, Feature, Gpu},
    runtime::{PerProcess, lock, warn},
};

/// The least time that each step of starting a device is given, since it includes the driver's first compilation.
const START_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
struct StartupState {
    gpu: OnceLock<&'static Gpu>,
    /// This is held while the kernels load, and while a feature is checked.
    turn: Mutex<()>,
}

fn state_of(ordinal: u32) -> Arc<StartupState> {
    static STATES: PerProcess<Mutex<BTreeMap<u32, Arc<StartupState>>>> = PerProcess::new();
    lock(STATES.get()).entry(ordinal).or_default().clone()
}

/// The device, if it has been started.
pub fn started_gpu(ordinal: u32) -> Option<&'static Gpu> {
    state_of(ordinal).gpu.get().copied().filter(|gpu| gpu.health.outcome(Feature::Assembly).is_some())
}

/// Starts a GPU. The first call loads the kernels and checks the one that every read uses. That blocks and waits for
/// all work on the device, so it is best done on the caller's thread. After an error, the next call tries again.
pub fn start_gpu(ordinal: u32, timeout: Duration) -> Result<&'static Gpu> {
    if let Some(gpu) = started_gpu(ordinal) {
        return Ok(gpu);
    }
    let context = Context::get(ordinal)?;
    let state = state_of(ordinal);
    let turn = lock(&state.turn);
    let gpu = match state.gpu.get() {
        Some(&gpu) => gpu,
        None => {
            let loaded = Gpu::load(context, timeout.max(START_TIMEOUT))?;
            *state.gpu.get_or_init(|| Box::leak(Box::new(loaded)))
        }
    };
    drop(turn);
    check_once(gpu, Feature::Assembly, timeout).map(|_| gpu)
}

/// Runs a feature's short check unless that has been done, and returns its outcome. This blocks. An error is not
/// recorded, so the next call checks again.
pub fn check_once(gpu: &'static Gpu, feature: Feature, timeout: Duration) -> Result<&'static CheckOutcome> {
    let ordinal = gpu.context.ordinal();
    let state = state_of(ordinal);
    let _turn = lock(&state.turn);
    if let Some(outcome) = gpu.health.outcome(feature) {
        return Ok(outcome);
    }
    let outcome = self_check::run(gpu, feature, CheckDepth::Short, timeout.max(START_TIMEOUT))?;
    // The check may have started nvCOMP.
    guard_exit();
    if let CheckOutcome::Failed(cause) = &outcome {
        warn(format!(
            "{feature} failed its self-check on cuda:{ordinal}, and is switched off: {cause}; \
                 please report this with the output of `zarrdirect doctor`"
        ));
    }
    Ok(gpu.health.record(feature, outcome))
}

/// Starts a device, and checks every feature with every encoding and on larger arrays.
pub fn long_check(ordinal: u32, timeout: Duration) -> Result<Vec<(Feature, CheckOutcome)>> {
    let gpu = start_gpu(ordinal, timeout)?;
    let outcome = |feature| match check_once(gpu, feature, timeout)? {
        CheckOutcome::Passed => self_check::run(gpu, feature, CheckDepth::Long, timeout),
        known => Ok(known.clone()),
    };
    Feature::all().map(|feature| Ok((feature, outcome(feature)?))).collect()
}
