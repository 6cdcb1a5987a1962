//! A GPU that is ready for reads, and the choice of which GPU this process uses.

use std::{env, sync::Arc, time::Duration};

use super::{convert::Normalisations, health::Health, kernels::Kernels, rates::Rates};
use crate::{
    ErrorKind,
    cuda::{Context, CuFile, Driver},
    error::Result,
    runtime::numa,
};

/// The variables by which launchers tell a rank its number on this machine.
const LOCAL_RANKS: [&str; 4] =
    ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK"];

/// The GPU that `device="auto"` stands for: the only one, or else this rank's. This call starts the driver.
pub fn default_ordinal() -> Option<u32> {
    let number = |name: &str| env::var(name).ok()?.trim().parse::<u32>().ok();
    // Slurm gives the number 0 to a batch script and to a step's only task on a node, and every rank that they spawn
    // inherits it.
    let shares_node = number("SLURM_STEP_NUM_TASKS").unwrap_or(1) > number("SLURM_STEP_NUM_NODES").unwrap_or(1);
    let rank = LOCAL_RANKS.into_iter().chain(shares_node.then_some("SLURM_LOCALID")).find_map(number);
    match Driver::get().ok()?.devices() {
        0 => None,
        1 => Some(0),
        // Ranks that outnumber the GPUs share them.
        devices => rank.map(|rank| rank % devices),
    }
}

/// The GPU that `device="cuda"` stands for: the calling thread's current one, or the first if it has chosen none.
pub fn current_ordinal() -> Result<u32> {
    let current = Driver::get().and_then(Driver::current_device);
    Ok(current.map_err(|error| error.within("cuda is not available"))?.unwrap_or(0))
}

/// A device with its kernels loaded. It is kept until the process ends.
pub struct Gpu {
    pub context: &'static Context,
    kernels: Result<Kernels>,
    pub(super) rates: Rates,
    pub(super) normalisations: Normalisations,
    /// Whether this machine appears to have GPUDirect Storage.
    pub(super) likely_direct: bool,
    pub health: Health,
    /// Each request under way holds a clone of this, so the reference count is their number.
    requests: Arc<()>,
    /// Each live wave holds a clone of this.
    waves: Arc<()>,
    /// A request holds this from asking [`Self::has_waves`] until its new wave is counted. So no other request finds
    /// the memory taken and no wave to wait for.
    pub(super) opening_wave: tokio::sync::Mutex<()>,
    /// The request that runs a self-check holds this, so that others wait for it without taking a blocking thread.
    pub checking: tokio::sync::Mutex<()>,
}

impl Gpu {
    /// Loads the kernels, which blocks. If the device cannot run them, that error is kept and the load still succeeds.
    pub fn load(context: &'static Context, timeout: Duration) -> Result<Self> {
        let properties = context.driver().properties(context.ordinal())?;
        numa::keep_near(&properties.pci_address);
        let rates = Rates::new(properties.multiprocessors);
        let kernels = match Kernels::load(context, timeout).or_else(|_| Kernels::load(context, timeout)) {
            Err(transient) if transient.kind() != ErrorKind::Device => return Err(transient),
            kernels => kernels,
        };
        let likely_direct = CuFile::is_likely_direct();
        Ok(Self {
            context,
            kernels,
            rates,
            normalisations: Normalisations::default(),
            likely_direct,
            health: Health::default(),
            requests: Arc::default(),
            waves: Arc::default(),
            opening_wave: Default::default(),
            checking: Default::default(),
        })
    }

    /// Counts a request as under way for as long as the result lives.
    pub fn count_request(&self) -> Arc<()> {
        self.requests.clone()
    }

    pub(super) fn requests_under_way(&self) -> usize {
        Arc::strong_count(&self.requests) - 1
    }

    /// Counts a wave for as long as the result lives.
    pub(super) fn count_wave(&self) -> Arc<()> {
        self.waves.clone()
    }

    pub(super) fn has_waves(&self) -> bool {
        Arc::strong_count(&self.waves) > 1
    }

    /// Fails if the kernels could not be loaded.
    pub fn check_kernels(&self) -> Result<()> {
        self.kernels().map(drop)
    }

    pub(super) fn kernels(&self) -> Result<&Kernels> {
        self.kernels.as_ref().map_err(Clone::clone)
    }
}
