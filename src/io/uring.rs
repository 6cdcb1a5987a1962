//! One io_uring for the process, driven by a thread of its own.
//!
//! The kernel cancels a thread's requests when that thread ends, and interrupts it to finish them, so neither callers
//! nor compute threads submit. The ring is small and registers nothing, which fits any limit on locked memory.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Read as _, Write as _},
    os::fd::AsRawFd,
    sync::{Arc, Mutex, OnceLock},
    thread,
    time::Duration,
};

use io_uring::{IoUring, Probe, opcode, squeue, types::Fd};
use rustix::event::{EventfdFlags, eventfd};

use super::request::{Direction, RingRequest};
use crate::runtime::{PerProcess, lock};

/// The size of the submission queue. More requests than this may be in flight.
const ENTRIES: u32 = 128;

/// The number of requests that one system call submits. The drive sees none of them until the kernel has prepared all.
const AT_ONCE: usize = 8;

/// The limit on the kernel's worker threads for this ring, which start on demand.
const WORKERS: u32 = 512;

/// The `user_data` of the wait for the doorbell. Any other is the address of a boxed [`RingRequest`].
const DOORBELL: u64 = 0;

static RING: PerProcess<OnceLock<Result<Arc<Ring>, String>>> = PerProcess::new();

pub struct Ring {
    inbox: Mutex<VecDeque<RingRequest>>,
    /// An eventfd that wakes the ring's thread. It is written to when the inbox stops being empty.
    doorbell: File,
}

impl RingRequest {
    fn entry(&self) -> squeue::Entry {
        let file = Fd(self.file.as_raw_fd());
        let start = self.memory.as_ptr();
        let len = self.memory.len() as u32;
        match self.direction {
            Direction::Read => opcode::Read::new(file, start, len).offset(self.offset).build(),
            Direction::Write => opcode::Write::new(file, start, len).offset(self.offset).build(),
        }
    }
}

impl Ring {
    /// Returns this process's ring, which the first call starts, or the reason why there can be none.
    pub fn get() -> Result<&'static Self, String> {
        RING.get().get_or_init(|| Self::start().map_err(|cause| cause.to_string())).as_deref().map_err(Clone::clone)
    }

    fn start() -> io::Result<Arc<Self>> {
        let mut builder = IoUring::builder();
        builder.dontfork().setup_cqsize(4 * ENTRIES);
        let mut uring: IoUring =
            builder.clone().setup_coop_taskrun().build(ENTRIES).or_else(|_| builder.build(ENTRIES))?;
        let mut probe = Probe::new();
        uring.submitter().register_probe(&mut probe)?;
        if !probe.is_supported(opcode::Read::CODE) || !uring.params().is_feature_nodrop() {
            return Err(io::Error::other("the kernel is older than 5.6"));
        }
        // A sandbox may allow making a ring and forbid entering it.
        push(&mut uring, &opcode::Nop::new().build());
        uring.submit_and_wait(1)?;
        uring.completion().for_each(drop);

        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into();
        let ring = Arc::new(Self { inbox: Mutex::default(), doorbell });
        let driver = ring.clone();
        thread::Builder::new().name("zarrdirect-ring".into()).spawn(move || driver.drive(uring))?;
        Ok(ring)
    }

    pub fn submit(&self, request: RingRequest) -> io::Result<()> {
        let first = {
            let mut inbox = lock(&self.inbox);
            inbox.push_back(request);
            inbox.len() == 1
        };
        if first { (&self.doorbell).write_all(&1u64.to_ne_bytes()) } else { Ok(()) }
    }

    fn drive(&self, mut uring: IoUring) {
        // Where a file system cannot start a read without waiting, the kernel gives the read a thread, and by default
        // has only four for each core. A few reads from a dead mount would then stop all others. Older kernels refuse
        // this call.
        let _ = uring.submitter().register_iowq_max_workers(&mut [WORKERS, 0]);
        let listen =
            opcode::PollAdd::new(Fd(self.doorbell.as_raw_fd()), libc::POLLIN as u32).build().user_data(DOORBELL);
        let mut requests = VecDeque::new();
        let mut rung = true;
        loop {
            if std::mem::take(&mut rung) {
                // The doorbell is cleared before the inbox is emptied, so that no later request goes unannounced.
                let _ = (&self.doorbell).read(&mut [0; 8]);
                push(&mut uring, &listen);
            }
            if requests.is_empty() {
                std::mem::swap(&mut requests, &mut lock(&self.inbox));
            }
            let room = (ENTRIES as usize - 1).saturating_sub(uring.submission().len()).min(requests.len()).min(AT_ONCE);
            for request in requests.drain(..room).filter(|request| !request.done.is_closed()) {
                let entry = request.entry();
                push(&mut uring, &entry.user_data(Box::into_raw(Box::new(request)) as u64));
            }
            let idle = requests.is_empty() && lock(&self.inbox).is_empty();
            match uring.submit_and_wait(usize::from(idle)) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => thread::sleep(Duration::from_millis(1)),
                _ => {}
            }
            for completion in uring.completion() {
                if completion.user_data() == DOORBELL {
                    rung = true;
                    continue;
                }
                // SAFETY: this is the box made above, and a request completes once.
                let RingRequest { done, .. } = *unsafe { Box::from_raw(completion.user_data() as *mut RingRequest) };
                let result = completion.result();
                let _ = done.send(usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result)));
            }
        }
    }
}

/// Queues an entry. Requests always leave one place free, for the doorbell.
fn push(uring: &mut IoUring, entry: &squeue::Entry) {
    // SAFETY: an entry refers only to the doorbell, or to what its boxed request keeps until it completes.
    unsafe { uring.submission().push(entry) }.expect("the queue has room");
}
