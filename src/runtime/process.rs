//! State that belongs to one process, and the handling of the two events that end it, fork and exit.

use std::{
    marker::PhantomData,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

static FORKS: AtomicU64 = AtomicU64::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);
static HOOKED: AtomicBool = AtomicBool::new(false);
/// The number of forks under way.
static FORKING: AtomicUsize = AtomicUsize::new(0);
/// The number of threads that are within [`without_fork`].
static UNFORKABLE: AtomicUsize = AtomicUsize::new(0);

/// The longest that a fork and [`without_fork`] wait for each other.
const FORK_TIMEOUT: Duration = Duration::from_secs(5);

/// A number that changes in the child of every fork.
pub fn generation() -> u64 {
    extern "C" fn forking() {
        FORKING.fetch_add(1, Ordering::SeqCst);
        wait_for_zero(&UNFORKABLE);
    }
    extern "C" fn in_parent() {
        FORKING.fetch_sub(1, Ordering::SeqCst);
    }
    extern "C" fn in_child() {
        FORKING.store(0, Ordering::SeqCst);
        UNFORKABLE.store(0, Ordering::SeqCst);
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    extern "C" fn exiting() {
        EXITING.store(true, Ordering::Relaxed);
    }
    // A `Once` would stay locked for ever in a child that is forked while it runs. Installing the hooks twice is
    // harmless.
    if !HOOKED.load(Ordering::Acquire) {
        // SAFETY: in a forked child and at exit, the handlers only store to atomics.
        unsafe {
            libc::pthread_atfork(Some(forking), Some(in_parent), Some(in_child));
            libc::atexit(exiting);
        }
        HOOKED.store(true, Ordering::Release);
    }
    FORKS.load(Ordering::Relaxed)
}

/// Runs brief `work` that takes another library's global lock or sets up its global state. A fork waits for the work,
/// since the child would otherwise find that lock held for ever. `work` must not call this function again.
pub fn without_fork<T>(work: impl FnOnce() -> T) -> T {
    let _guard = ForkGuard::new();
    work()
}

/// A guard that makes forks wait until it is dropped.
struct ForkGuard;

impl ForkGuard {
    fn new() -> Self {
        generation();
        let mut may_wait = true;
        loop {
            UNFORKABLE.fetch_add(1, Ordering::SeqCst);
            let guard = Self;
            if !may_wait || FORKING.load(Ordering::SeqCst) == 0 {
                return guard;
            }
            drop(guard);
            may_wait = wait_for_zero(&FORKING);
        }
    }
}

impl Drop for ForkGuard {
    fn drop(&mut self) {
        UNFORKABLE.fetch_sub(1, Ordering::SeqCst);
    }
}

fn wait_for_zero(count: &AtomicUsize) -> bool {
    let start = Instant::now();
    while count.load(Ordering::SeqCst) > 0 {
        if start.elapsed() > FORK_TIMEOUT {
            return false;
        }
        thread::sleep(Duration::from_micros(50));
    }
    true
}

/// Whether the process has begun to exit. No new work starts then, and resources are leaked, not freed.
pub fn is_exiting() -> bool {
    EXITING.load(Ordering::SeqCst)
}

/// Marks the process as exiting, from an exit handler that runs before this module's own.
pub fn begin_exit() {
    EXITING.store(true, Ordering::SeqCst);
}

/// Whether the calling thread is one of this crate's own. Their names all start with the crate's name.
pub fn is_background() -> bool {
    std::thread::current().name().is_some_and(|name| name.starts_with("zarrdirect"))
}

/// Locks a mutex even if a holder has panicked. A panic fails its own job, and must not fail later ones.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A value that is made on first use, and made again in a forked child.
///
/// The child leaks the parent's value, since its locks may be held by threads that no longer exist.
pub struct PerProcess<T> {
    slot: AtomicPtr<(u64, T)>,
    owns: PhantomData<Mutex<T>>,
}

impl<T: Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self { slot: AtomicPtr::new(std::ptr::null_mut()), owns: PhantomData }
    }

    /// Returns this process's value. Threads that race may each call `make`, and then all but one result is dropped.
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

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_child_never_finds_a_lock_held_that_is_taken_without_fork() {
        static FOREIGN: Mutex<()> = Mutex::new(());
        let (locked, is_locked) = mpsc::channel();
        thread::spawn(move || {
            without_fork(|| {
                let _held = lock(&FOREIGN);
                locked.send(()).unwrap();
                thread::sleep(Duration::from_millis(100));
            })
        });
        is_locked.recv().unwrap();
        let mut status = -1;
        // SAFETY: the child only tries a lock and exits.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(FOREIGN.try_lock().is_err().into()),
                child => libc::waitpid(child, &mut status, 0),
            };
        }
        assert_eq!(status, 0);
    }
}
