//! The flag that marks a handle as closed.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use super::engine::Engine;
use crate::{
    error::{Result, bail},
    memory,
};

/// Whether a handle, or one that it came from, has been closed.
#[derive(Default)]
pub struct CloseFlag {
    closed: AtomicBool,
    parent: Option<Arc<CloseFlag>>,
}

impl CloseFlag {
    /// The flag for a handle that comes from this one, and so is closed with it.
    pub fn child(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { closed: AtomicBool::new(false), parent: Some(self.clone()) })
    }

    /// Closes the handle. Closing the one that `open` gave also frees the caches and idle GPU memory.
    pub fn close(&self, engine: &Engine) {
        self.closed.store(true, Relaxed);
        if self.parent.is_none() {
            engine.context().clear();
            memory::release_idle();
        }
    }

    /// Fails if the handle is closed.
    pub fn check(&self) -> Result<()> {
        if self.closed.load(Relaxed) {
            bail!(InvalidArgument, "the handle is closed");
        }
        self.parent.as_deref().map_or(Ok(()), Self::check)
    }
}
