//! One GPU, ready for reads; and which one is this process's.

use std::{
    collections::BTreeMap,
    env,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use super::{
    check::{self, Health},
    convert::Normalisations,
    kernels::Kernels,
    route::Rates,
};
use crate::{
    ErrorKind,
    cuda::{Context, CuFile, Driver, guard_exit},
    error::Result,
    runtime::{PerProcess, lock, numa},
};

/// Variables by which launchers tell a rank its number on this machine.
const LOCAL_RANKS: [&str; 4] =
    ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK"];

/// The least time that each step of starting a device is given, since it includes the driver's first compilation.
const START_TIMEOUT: Duration = Duration::from_secs(30);

/// The GPU that `device="auto"` stands for: the only one, else this rank's. Asking starts the driver.
pub fn default_ordinal() -> Option<u32> {
    let number = |name: &str| env::var(name).ok()?.trim().parse::<u32>().ok();
    // A batch script, and a step's only task on a node, have the number 0, which every rank that they spawn inherits.
    let shares_node = number("SLURM_STEP_NUM_TASKS").unwrap_or(1) > number("SLURM_STEP_NUM_NODES").unwrap_or(1);
    let rank = LOCAL_RANKS.into_iter().chain(shares_node.then_some("SLURM_LOCALID")).find_map(number);
    match Driver::get().ok()?.devices() {
        0 => None,
        1 => Some(0),
        // Ranks that outnumber the GPUs share them.
        devices => rank.map(|rank| rank % devices),
    }
}

/// A device with its kernels loaded. It is kept for good.
pub struct Gpu {
    pub(super) context: &'static Context,
    kernels: Result<Kernels>,
    pub(super) rates: Rates,
    pub(super) normalisations: Normalisations,
    pub(super) likely_direct: bool,
    health: OnceLock<Health>,
}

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

    fn load(context: &'static Context, timeout: Duration) -> Result<Self> {
        let properties = context.driver().properties(context.ordinal())?;
        numa::keep_near(&properties.pci_address);
        let rates = Rates::new(properties.multiprocessors);
        let kernels = match Kernels::load(context, timeout).or_else(|_| Kernels::load(context, timeout)) {
            Err(passing) if passing.kind() != ErrorKind::Device => return Err(passing),
            kernels => kernels,
        };
        let (normalisations, likely_direct) = (Normalisations::default(), CuFile::is_likely_direct());
        Ok(Self { context, kernels, rates, normalisations, likely_direct, health: OnceLock::new() })
    }

    pub(super) fn kernels(&self) -> Result<&Kernels> {
        self.kernels.as_ref().map_err(Clone::clone)
    }

    /// What the self-check found. Until it has run, every feature counts as working: that is how it runs.
    pub(super) fn health(&self) -> &Health {
        static UNCHECKED: Health = Health::new();
        self.health.get().unwrap_or(&UNCHECKED)
    }
}
