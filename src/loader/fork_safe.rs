//! A shared value that a forked child can go on with, whatever the parent's other threads were doing.

use std::{
    marker::PhantomData,
    sync::{
        Mutex,
        atomic::{AtomicPtr, Ordering},
    },
};

use crate::runtime::{PerProcess, lock};

/// A value under a mutex that each process has for itself.
///
/// A change is made to a copy, which then replaces the value in one store. So a child that is forked during a change
/// finds the value as it was before it, and a free mutex.
pub struct ForkSafe<T> {
    mutex: PerProcess<Mutex<()>>,
    value: AtomicPtr<T>,
    owns: PhantomData<Mutex<T>>,
}

impl<T: Clone> ForkSafe<T> {
    pub fn new(value: T) -> Self {
        Self { mutex: PerProcess::new(), value: AtomicPtr::new(Box::into_raw(Box::new(value))), owns: PhantomData }
    }

    /// Looks at the value.
    pub fn read<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        let _guard = lock(self.mutex.get());
        // SAFETY: the pointer is from a box, which only a holder of the mutex frees.
        look(unsafe { &*self.value.load(Ordering::Acquire) })
    }

    /// Changes a copy of the value, and then puts the copy in its place.
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let guard = lock(self.mutex.get());
        // SAFETY: as in `read`.
        let mut copy = Box::new(unsafe { &*self.value.load(Ordering::Acquire) }.clone());
        let result = change(&mut copy);
        let old = self.value.swap(Box::into_raw(copy), Ordering::AcqRel);
        drop(guard);
        // SAFETY: the box was replaced under the mutex, so no other thread can reach it.
        drop(unsafe { Box::from_raw(old) });
        result
    }
}

impl<T> Drop for ForkSafe<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer is from a box, and `&mut self` shows that nothing borrows the value.
        drop(unsafe { Box::from_raw(*self.value.get_mut()) });
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Barrier, thread};

    use super::*;

    #[test]
    fn a_child_forked_during_a_change_goes_on_from_the_value_before_it() {
        let shared = ForkSafe::new([1, 1]);
        let barrier = Barrier::new(2);
        let mut status = -1;
        thread::scope(|scope| {
            scope.spawn(|| {
                shared.update(|pair| {
                    pair[0] = 2;
                    barrier.wait();
                    barrier.wait();
                    pair[1] = 2;
                });
            });
            barrier.wait();
            // SAFETY: the child only uses the value and exits. The alarm ends it if it hangs.
            unsafe {
                match libc::fork() {
                    0 => {
                        libc::alarm(30);
                        shared.update(|pair| pair[1] = 3);
                        libc::_exit(shared.read(|pair| *pair != [1, 3]).into())
                    }
                    child => libc::waitpid(child, &mut status, 0),
                };
            }
            barrier.wait();
        });
        assert_eq!((status, shared.read(|pair| *pair)), (0, [2, 2]));
    }
}
