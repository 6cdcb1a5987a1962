//! Opens a request's waves, and limits how many run at once.

use std::{
    collections::VecDeque,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use async_task::Task;

use super::{
    contents::Item,
    shared::Shared,
    sizes::{WAVES, slab_for},
    slab::{PAGE, Slab},
    wave::Wave,
};
use crate::{
    ErrorKind,
    error::Result,
    runtime::{blocking, lock, named_wait, spawn},
};

/// On a full device, how long a request waits for the slab of another's wave, and how often it looks. That wave may in
/// turn be waiting for a descriptor of this request's.
const TURN_TIMEOUT: Duration = Duration::from_millis(500);
const TURN_TICK: Duration = Duration::from_millis(1);

/// The waves of one request.
pub struct Waves {
    pub shared: Arc<Shared>,
    slab_bytes: usize,
    open: Option<Wave>,
    /// Oldest first.
    running: VecDeque<Task<Result<()>>>,
    /// Whether the youngest is larger than its lease.
    alone: bool,
}

impl Waves {
    /// `shared` holds one lease of `slab_bytes`.
    pub fn new(shared: Shared, slab_bytes: usize) -> Self {
        Self { shared: Arc::new(shared), slab_bytes, open: None, running: VecDeque::new(), alone: false }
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
    pub fn try_add(&mut self, item: Item, tables: usize) -> Option<Item> {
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

    /// Opens a wave with room for `need` bytes, after the last was submitted. It may wait for earlier waves to end.
    ///
    /// The inner error says that the device has no such room, so a smaller need may be tried. The outer one ends the
    /// request.
    pub async fn open_next(&mut self, need: usize) -> Result<Result<()>> {
        let slab = match self.next_slab(slab_for(need)).await?.map_err(|error| self.shared.with_location(error)) {
            Err(no_room) if no_room.kind() == ErrorKind::OutOfMemory => return Ok(Err(no_room)),
            slab => slab?,
        };
        self.open = Some(Wave::new(self.shared.clone(), slab).map_err(|error| self.shared.with_location(error))?);
        Ok(Ok(()))
    }

    /// The outer error is an earlier wave's, and the inner one the allocation's.
    async fn next_slab(&mut self, least: usize) -> Result<Result<Slab>> {
        let leases = {
            let mut leases = lock(&self.shared.leases);
            let wanted = leases.len() <= self.running.len() && leases.len() < WAVES;
            leases.extend(wanted.then(|| self.shared.context.budget.try_lease(self.slab_bytes as u64)).flatten());
            leases.len()
        };
        let was_alone = std::mem::replace(&mut self.alone, least > self.slab_bytes);
        self.wait_until_running(if was_alone || self.alone { 0 } else { leases - 1 }).await?;
        // The model needs the memory more. Fewer waves, smaller ones and taking turns with other reads are only slower.
        let began = Instant::now();
        let gpu = self.shared.gpu;
        loop {
            let size = self.slab_bytes.max(least);
            let may_wait = gpu.has_waves() && began.elapsed() < TURN_TIMEOUT;
            let is_last_resort = self.running.is_empty() && size == least && !may_wait;
            match named_wait(&self.shared.name, "", "GPU memory", Slab::new(gpu.context, size, is_last_resort)).await {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && !is_last_resort => {}
                slab => return Ok(slab),
            }
            if !self.running.is_empty() {
                self.wait_until_running(self.running.len() - 1).await?;
            } else if may_wait {
                blocking(|| thread::sleep(TURN_TICK)).await?;
            } else {
                self.slab_bytes = (size / 2).next_multiple_of(PAGE).min(size - PAGE);
            }
        }
    }
}
