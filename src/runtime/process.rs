//! State that belongs to one process, and the two events that end it: fork and exit.

use std::{
    marker::PhantomData,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering},
    },
};

static FORKS: AtomicU64 = AtomicU64::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);
static HOOKED: AtomicBool = AtomicBool::new(false);

/// A number that changes in the child of every fork.
pub fn generation() -> u64 {
    extern "C" fn forked() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    extern "C" fn exiting() {
        EXITING.store(true, Ordering::Relaxed);
    }
    // Not a `Once`, which stays locked for ever in a child forked while it runs. Hooking twice is harmless.
    if !HOOKED.load(Ordering::Acquire) {
        // SAFETY: both handlers only store to an atomic, which is allowed in a forked child and at exit.
        unsafe {
            libc::pthread_atfork(None, None, Some(forked));
            libc::atexit(exiting);
        }
        HOOKED.store(true, Ordering::Release);
    }
    FORKS.load(Ordering::Relaxed)
}

/// Whether the process has begun to exit. No new work starts then, and resources are leaked, not freed.
pub fn is_exiting() -> bool {
    EXITING.load(Ordering::SeqCst)
}

/// Marks the process as exiting, from an exit handler that runs before this module's own.
pub fn begin_exit() {
    EXITING.store(true, Ordering::SeqCst);
}

/// Whether this is one of this crate's own threads, all of whose names start with the crate's, and not a caller's.
pub fn is_background() -> bool {
    std::thread::current().name().is_some_and(|name| name.starts_with("zarrdirect"))
}

/// Locks a mutex even if a holder panicked: a panic fails its own job, and must not fail later ones.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A value made on first use, and made anew in a forked child.
///
/// The parent's value is leaked there, since its locks may be held by threads that no longer exist.
pub struct PerProcess<T> {
    slot: AtomicPtr<(u64, T)>,
    owns: PhantomData<Mutex<T>>,
}

impl<T: Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self { slot: AtomicPtr::new(std::ptr::null_mut()), owns: PhantomData }
    }

    /// This process's value. Threads that race may each call `make`, and all but one result is dropped.
    pub fn get_or(&self, make: impl FnOnce() -> T) -> &T {
        let now = generation();
        let seen = self.slot.load(Ordering::Acquire);
        // SAFETY: a pointer in the slot comes from a box that is freed only when `self` is dropped.
        if let Some((made, value)) = unsafe { seen.as_ref() }
            && *made == now
        {
            return value;
        }
        let fresh = Box::into_raw(Box::new((now, make())));
        match self.slot.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire) {
            // SAFETY: `fresh` now lives in the slot.
            Ok(_) => unsafe { &(*fresh).1 },
            // SAFETY: `fresh` was never shared, and `winner` lives in the slot.
            Err(winner) => unsafe {
                drop(Box::from_raw(fresh));
                &(*winner).1
            },
        }
    }

    pub fn get(&self) -> &T
    where
        T: Default,
    {
        self.get_or(T::default)
    }
}

impl<T: Sync> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let slot = *self.slot.get_mut();
        // SAFETY: the pointer is null or from a box, and `&mut self` shows that nothing borrows the value.
        unsafe {
            if slot.as_ref().is_some_and(|(made, _)| *made == generation()) {
                drop(Box::from_raw(slot));
            }
        }
    }
}
