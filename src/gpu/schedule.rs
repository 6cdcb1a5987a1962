//! Opens a request's waves, and limits how many run at once.

use std::{collections::VecDeque, sync::Arc};

use async_task::Task;

use super::{
    shared::Shared,
    sizes::{WAVES, slab_for},
    slab::{PAGE, Slab},
    wave::Wave,
};
use crate::{
    ErrorKind,
    error::Result,
    runtime::{lock, spawn, watch},
};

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

    /// Closes the open wave, and waits until at most `most` are running.
    pub async fn drain_to(&mut self, most: usize) -> Result<()> {
        self.running.extend(self.open.take().map(|wave| spawn(wave.run())));
        while self.running.len() > most {
            self.running.pop_front().expect("there are more than `most`").await?;
        }
        Ok(())
    }

    /// A wave with room for `need` bytes, of which the stored ones start at a multiple of `alignment`.
    pub async fn with_room(&mut self, need: usize, alignment: usize) -> Result<&mut Wave> {
        if self.open.as_ref().is_none_or(|wave| wave.room(alignment) < need) {
            let slab = self.next_slab(slab_for(need)).await.map_err(|error| self.shared.blame(error))?;
            self.open = Some(Wave::new(self.shared.clone(), slab).map_err(|error| self.shared.blame(error))?);
        }
        Ok(self.open.as_mut().expect("a wave has just been opened"))
    }

    async fn next_slab(&mut self, least: usize) -> Result<Slab> {
        self.drain_to(usize::MAX).await?;
        let leases = {
            let mut leases = lock(&self.shared.leases);
            let wanted = leases.len() <= self.running.len() && leases.len() < WAVES;
            leases.extend(wanted.then(|| self.shared.context.budget.try_lease(self.slab_bytes as u64)).flatten());
            leases.len()
        };
        let was_alone = std::mem::replace(&mut self.alone, least > self.slab_bytes);
        self.drain_to(if was_alone || self.alone { 0 } else { leases - 1 }).await?;
        loop {
            let size = self.slab_bytes.max(least);
            match watch(&self.shared.name, "", "GPU memory", Slab::new(self.shared.gpu.context, size)).await {
                // The model needs the memory more. Fewer waves, and then smaller ones, are only slower.
                Err(error) if error.kind() == ErrorKind::OutOfMemory && !self.running.is_empty() => {
                    self.drain_to(self.running.len() - 1).await?
                }
                Err(error) if error.kind() == ErrorKind::OutOfMemory && size > least => {
                    self.slab_bytes = (size / 2).next_multiple_of(PAGE).min(size - PAGE)
                }
                slab => return slab,
            }
        }
    }
}
