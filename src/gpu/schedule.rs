//! Opens and submits the waves of a request, and limits how many run at once.

use std::{
    collections::VecDeque,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use async_task::Task;

use super::{
    contents::WaveItem,
    request_state::RequestState,
    sizes::{WAVES, slab_for},
    slab::{PAGE, Slab},
    wave::Wave,
};
use crate::{
    ErrorKind,
    error::Result,
    runtime::{blocking, lock, named_wait, spawn},
};

/// How long a request waits on a full device for another request's wave to free its slab, before it makes do with less
/// memory, and how often it checks.
const SLAB_WAIT: Duration = Duration::from_millis(500);
const SLAB_WAIT_TICK: Duration = Duration::from_millis(1);

/// The longest wait of a request that cannot make do with less, whatever its timeout is. The wait must end, because the
/// other wave may itself be waiting for a descriptor that this request holds.
const LONGEST_SLAB_WAIT: Duration = Duration::from_secs(60);

/// The waves of one request.
pub struct Waves {
    pub state: Arc<RequestState>,
    slab_bytes: usize,
    /// The handle's limit on a wait without progress.
    timeout: Duration,
    /// The wave that is being filled.
    open: Option<Wave>,
    /// The tasks of the submitted waves, oldest first.
    running: VecDeque<Task<Result<()>>>,
    /// Whether the newest wave is larger than its lease, and so must run alone.
    runs_alone: bool,
}

impl Waves {
    /// Starts with no wave. `state` must hold one lease of `slab_bytes`.
    pub fn new(state: RequestState, slab_bytes: usize, timeout: Duration) -> Self {
        Self { state: Arc::new(state), slab_bytes, timeout, open: None, running: VecDeque::new(), runs_alone: false }
    }

    /// Whether the wave that is being filled has room for `need` bytes, from a multiple of `alignment` on.
    pub fn has_room(&self, need: usize, alignment: usize) -> bool {
        self.open.as_ref().is_some_and(|wave| wave.room(alignment) >= need)
    }

    /// The wave that is being filled. There is one after [`Self::open_next`] and until [`Self::submit`].
    pub fn filling(&mut self) -> &mut Wave {
        self.open.as_mut().expect("a wave has been opened")
    }

    /// Adds an item that needs no reading, or gives it back if the wave has no room for its `tables`.
    #[must_use]
    pub fn try_add(&mut self, item: WaveItem, tables: usize) -> Option<WaveItem> {
        if !self.has_room(tables, 1) {
            return Some(item);
        }
        self.filling().add(item, tables);
        None
    }

    /// Starts a task that launches the kernels of the wave that is being filled, once its reads have ended.
    pub fn submit(&mut self) {
        self.running.extend(self.open.take().map(|wave| spawn(wave.run())));
    }

    /// Waits for the oldest waves until at most `most` are running.
    pub async fn wait_until_running(&mut self, most: usize) -> Result<()> {
        while self.running.len() > most {
            self.running.pop_front().expect("there are more than `most`").await?;
        }
        Ok(())
    }

    /// Opens a wave with room for `need` bytes, after the last was submitted. It may wait for earlier waves to end, and
    /// on a full device for those of other requests, however slow their storage or the GPU is, up to the timeout.
    pub async fn open_next(&mut self, need: usize) -> Result<()> {
        self.open_within(need, self.timeout.min(LONGEST_SLAB_WAIT)).await?
    }

    /// Does what [`Self::open_next`] does for a caller that could try a smaller need, and so waits only briefly for
    /// other requests. It returns whether the device had room.
    pub async fn try_open_next(&mut self, need: usize) -> Result<bool> {
        Ok(self.open_within(need, Duration::ZERO).await?.is_ok())
    }

    /// Opens a wave. While other waves hold the memory for it, this does not give up before `longest_wait`.
    ///
    /// The inner error says that the device has no such room. The outer one ends the request.
    async fn open_within(&mut self, need: usize, longest_wait: Duration) -> Result<Result<()>> {
        let least = slab_for(need);
        let leases = {
            let mut leases = lock(&self.state.leases);
            let wanted = leases.len() <= self.running.len() && leases.len() < WAVES;
            leases.extend(wanted.then(|| self.state.context.budget.try_lease(self.slab_bytes as u64)).flatten());
            leases.len()
        };
        let was_alone = std::mem::replace(&mut self.runs_alone, least > self.slab_bytes);
        self.wait_until_running(if was_alone || self.runs_alone { 0 } else { leases - 1 }).await?;
        // The device's last free memory is left to the model. So on a full device this runs fewer waves, then takes
        // turns with other requests, then shrinks the slab, and only then takes that memory.
        let began = Instant::now();
        let gpu = self.state.gpu;
        loop {
            let size = self.slab_bytes.max(least);
            let turn = named_wait(&self.state.name, "", "GPU memory", gpu.opening_wave.lock()).await;
            let has_waves = gpu.has_waves();
            let may_wait = has_waves && began.elapsed() < SLAB_WAIT;
            let is_last_resort = self.running.is_empty() && size == least && !may_wait;
            let slab =
                named_wait(&self.state.name, "", "GPU memory", Slab::new(gpu.context, size, is_last_resort)).await;
            let no_room = match slab.map_err(|error| self.state.with_location(error)) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => error,
                slab => {
                    let wave = Wave::new(self.state.clone(), slab?);
                    self.open = Some(wave.map_err(|error| self.state.with_location(error))?);
                    return Ok(Ok(()));
                }
            };
            drop(turn);
            if !self.running.is_empty() {
                self.wait_until_running(self.running.len() - 1).await?;
            } else if !may_wait && size > least {
                self.slab_bytes = (size / 2).next_multiple_of(PAGE).min(size - PAGE);
            } else if may_wait || (has_waves && began.elapsed() < longest_wait) {
                blocking(|| thread::sleep(SLAB_WAIT_TICK)).await?;
            } else {
                return Ok(Err(no_room));
            }
        }
    }
}
