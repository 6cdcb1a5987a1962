//! A thread of the pool, as the other threads see it.
//!
//! Linux tends to wake a thread on the core of the thread that woke it, above all in a virtual machine, and takes
//! milliseconds to part the two again. That is all of a small read. So a thread that goes on working bars the one that
//! it calls from its own core, until that one runs.

use std::{
    sync::{Arc, Mutex},
    thread::{self, Thread},
};

use super::lock;

pub struct Worker {
    thread: Thread,
    id: os::Id,
    /// The cores that the thread may run on, while it is barred from one of them.
    allowed: Mutex<Option<os::Cores>>,
}

impl Worker {
    pub fn current() -> Arc<Self> {
        Arc::new(Self { thread: thread::current(), id: os::id(), allowed: Mutex::new(None) })
    }

    pub fn unpark(&self) {
        self.thread.unpark();
    }

    /// Keeps the thread off the calling thread's core, if it has another.
    pub fn bar_from_here(&self) {
        let mut allowed = lock(&self.allowed);
        *allowed = allowed.or_else(|| os::bar(self.id, core()?));
    }

    /// Gives the thread all its cores back.
    pub fn unbar(&self) {
        if let Some(allowed) = lock(&self.allowed).take() {
            os::allow(self.id, &allowed);
        }
    }
}

pub use os::core;

#[cfg(target_os = "linux")]
mod os {
    pub type Id = libc::pid_t;
    pub type Cores = libc::cpu_set_t;

    pub fn id() -> Id {
        // SAFETY: the call has no preconditions.
        unsafe { libc::syscall(libc::SYS_gettid) as Id }
    }

    /// The core that this thread is running on.
    pub fn core() -> Option<usize> {
        // SAFETY: the call has no preconditions.
        usize::try_from(unsafe { libc::sched_getcpu() }).ok().filter(|&core| core < libc::CPU_SETSIZE as usize)
    }

    /// Takes a core from a thread, and gives the cores that it had.
    pub fn bar(thread: Id, core: usize) -> Option<Cores> {
        // SAFETY: zeros are an empty set, the call writes no more than its size, and `core` is within a set.
        unsafe {
            let mut had: Cores = std::mem::zeroed();
            libc::sched_getaffinity(thread, size_of_val(&had), &mut had);
            let mut left = had;
            libc::CPU_CLR(core, &mut left);
            (libc::CPU_COUNT(&left) > 0 && allow(thread, &left)).then_some(had)
        }
    }

    pub fn allow(thread: Id, cores: &Cores) -> bool {
        // SAFETY: the call reads no more than the set's size.
        unsafe { libc::sched_setaffinity(thread, size_of_val(cores), cores) == 0 }
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    pub type Id = u8;
    pub type Cores = u8;

    pub fn id() -> Id {
        0
    }

    pub fn core() -> Option<usize> {
        None
    }

    pub fn bar(_: Id, _: usize) -> Option<Cores> {
        None
    }

    pub fn allow(_: Id, _: &Cores) -> bool {
        false
    }
}
