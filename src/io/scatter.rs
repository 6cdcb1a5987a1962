//! Many small reads from the page cache in one system call.
//!
//! Entering the kernel costs a fifth of reading a page. These rings never have a request in flight between two calls,
//! so any thread may use any of them, and may end.

use std::{fs::File, os::fd::AsRawFd, sync::Mutex};

use io_uring::{IoUring, opcode, types::Fd};

use super::store::{CachedRead, MOST_CACHED_READS};
use crate::runtime::{PerProcess, lock, machine};

/// With fewer reads than this, separate system calls are as quick.
const LEAST_READS: usize = 4;

/// A process has at most this many rings. Each takes a descriptor and two locked pages, so the process gets one ring
/// for each of the following amounts of its limits.
const RINGS: usize = 16;
const DESCRIPTORS_EACH: usize = 64;
const LOCKED_BYTES_EACH: u64 = 512 << 10;

/// `IORING_ENTER_GETEVENTS`.
const WAIT: u32 = 1;

static SPARE: PerProcess<Mutex<Spare>> = PerProcess::new();

struct Spare {
    rings: Vec<IoUring>,
    /// The number of rings that may still be made. It becomes 0 if making one fails, and a ring that fails is not
    /// replaced.
    allowed: usize,
}

fn spare() -> &'static Mutex<Spare> {
    SPARE.get_or(|| {
        let lockable = machine::locked_limit().map_or(RINGS, |bytes| (bytes / LOCKED_BYTES_EACH) as usize);
        let allowed = (machine::descriptor_limit() / DESCRIPTORS_EACH).min(lockable).min(RINGS);
        Mutex::new(Spare { rings: Vec::new(), allowed })
    })
}

fn take_ring() -> Option<IoUring> {
    let mut spare = lock(spare());
    spare.rings.pop().or_else(|| {
        let left = std::mem::take(&mut spare.allowed).checked_sub(1)?;
        let ring: IoUring = IoUring::builder().dontfork().build(MOST_CACHED_READS as u32).ok()?;
        // Before Linux 5.17, which brought this feature, a read that must not wait could still go to a kernel thread.
        ring.params().is_feature_skip_cqe_on_success().then(|| {
            spare.allowed = left;
            ring
        })
    })
}

/// Makes those of `reads` whose bytes the page cache holds, and returns whether it tried them all.
pub fn read_cached(file: &File, reads: &mut [CachedRead]) -> bool {
    let suits = (LEAST_READS..=MOST_CACHED_READS).contains(&reads.len());
    let Some(mut ring) = suits.then(take_ring).flatten() else { return false };
    let mut queue = ring.submission();
    for (read, number) in reads.iter_mut().zip(0..) {
        let len = u32::try_from(read.into.len()).unwrap_or(0);
        let entry = opcode::Read::new(Fd(file.as_raw_fd()), read.into.as_mut_ptr(), len).offset(read.offset);
        // SAFETY: every read that is submitted ends before this function does, and the others go with their ring.
        unsafe { queue.push(&entry.rw_flags(libc::RWF_NOWAIT).build().user_data(number)) }.expect("the ring is empty");
    }
    drop(queue);
    let submitted = ring.submit().unwrap_or(0);
    let mut ended = 0;
    loop {
        for completion in ring.completion() {
            let read = &mut reads[completion.user_data() as usize];
            read.is_done = usize::try_from(completion.result()) == Ok(read.into.len());
            ended += 1;
        }
        if ended >= submitted {
            break;
        }
        // SAFETY: the call has no argument to point to. It submits nothing, and waits for what has ended already.
        let _ = unsafe { ring.submitter().enter::<libc::sigset_t>(0, 1, WAIT, None) };
    }
    if submitted == reads.len() {
        lock(spare()).rings.push(ring);
    }
    submitted == reads.len()
}
