//! The process's compute threads, and the order in which they take tasks.
//!
//! Older jobs go first, so that the batch that is needed soonest is finished soonest. The pool has a number of *seats*,
//! which is how many tasks may run at once. A caller that waits for a job may take a seat and run that job's tasks
//! itself, which saves two thread wake-ups on a small read.
//!
//! While reads must wait for storage, the tasks that lead up to a read go before older jobs' decoding. Otherwise a new
//! job would ask for its bytes only once the threads had nothing left to do.
//!
//! Small, similar jobs can be marked as *peers*. A thread skips a peer that another thread is working on, if a later
//! one is free. Threads that share a job pass its cache lines back and forth, which between sockets can halve their
//! speed.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use async_task::Runnable;

use super::{PerProcess, lock, machine, numa, without_fork};

/// How long an idle thread looks for work before it sleeps. This is about the gap between two reads of a tight loop.
const SPIN: Duration = Duration::from_micros(150);

/// After this many fetching tasks in a row, an older computing task gets a turn.
const FETCHES_IN_A_ROW: usize = 32;

static POOL: PerProcess<ComputePool> = PerProcess::new();

/// A limit on how many threads a group of jobs, such as those of one handle, may occupy together.
#[derive(Debug)]
pub struct ThreadQuota {
    threads: AtomicUsize,
    /// The number of the group's tasks that are running. It changes only under the pool's lock.
    running: AtomicUsize,
    is_cold: AtomicBool,
}

impl ThreadQuota {
    /// A quota of `threads` threads, or by default of this rank's share of the cores. The pool grows to fit it.
    pub fn new(threads: Option<usize>) -> Arc<Self> {
        let pool = ComputePool::get();
        let threads = threads.unwrap_or(pool.share);
        let mut state = lock(&pool.state);
        state.seats = state.seats.max(threads);
        Arc::new(Self { threads: threads.into(), running: 0.into(), is_cold: false.into() })
    }

    pub fn threads(&self) -> usize {
        self.threads.load(Relaxed)
    }

    /// Lowers the limit to `threads`. A rank does this when it learns that others share its cores.
    pub fn narrow(&self, threads: usize) {
        self.threads.fetch_min(threads, Relaxed);
    }

    /// Records whether the latest read had to wait for storage.
    #[inline]
    pub fn note_read(&self, waits: bool) {
        // Writing only on a change lets the threads go on sharing the cache line.
        if self.is_cold() != waits {
            self.is_cold.store(waits, Relaxed);
        }
    }

    /// Whether the group's latest read had to wait for storage.
    pub fn is_cold(&self) -> bool {
        self.is_cold.load(Relaxed)
    }

    /// Whether the group may start another task at this moment.
    pub fn has_room(&self) -> bool {
        self.running.load(Relaxed) < self.threads()
    }
}

/// The facts about a job by which the pool orders its tasks.
#[derive(Clone)]
pub(super) struct Ticket {
    pub job: u64,
    pub quota: Arc<ThreadQuota>,
    pub is_peer: bool,
}

/// The priority class of a task. An earlier variant runs first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TaskKind {
    /// The task finds and reads stored bytes, and decodes only those that arrive without waiting.
    Fetching,
    Computing,
}

/// The runnable tasks of one job that are of one kind.
struct JobQueue {
    kind: TaskKind,
    ticket: Ticket,
    tasks: VecDeque<Runnable>,
}

#[derive(Default)]
struct PoolState {
    /// The queues, sorted by kind and then by job. None is empty.
    queues: VecDeque<JobQueue>,
    /// How many tasks may run at once.
    seats: usize,
    running: usize,
    /// The job of each running task.
    occupied: Vec<u64>,
    /// The number of fetching tasks that have been taken since the last computing one.
    fetches: usize,
    threads: usize,
    /// The sleeping threads. The one that slept last has the warmest caches, and is woken first.
    sleeping: Vec<Thread>,
    /// The number of threads that are awake without a task, and will check the queues before they sleep.
    searching: usize,
}

impl PoolState {
    fn find(&self, kind: TaskKind, job: u64) -> Result<usize, usize> {
        self.queues.binary_search_by_key(&(kind, job), |queue| (queue.kind, queue.ticket.job))
    }

    /// The index of the queue with the highest priority whose job may start a task now.
    fn first_runnable(&self) -> Option<usize> {
        if self.running >= self.seats {
            return None;
        }
        let has_room = |queue: &JobQueue| queue.ticket.quota.has_room();
        let first = self.queues.iter().position(has_room)?;
        let computing = self.queues.partition_point(|queue| queue.kind == TaskKind::Fetching);
        let Some(other) = (first < computing).then(|| self.queues.range(computing..).position(has_room)).flatten()
        else {
            return Some(first);
        };
        // A fetching task overtakes older work only within its own quota, and only a limited number of times in a row.
        let [fetching, waiting] = [first, computing + other].map(|index| &self.queues[index].ticket);
        let overtakes = Arc::ptr_eq(&fetching.quota, &waiting.quota) && self.fetches < FETCHES_IN_A_ROW;
        Some(if overtakes || fetching.job < waiting.job { first } else { computing + other })
    }

    /// The queue that a thread should take from. It is the first runnable one, or else a peer of that on which no
    /// thread is working.
    fn best_runnable(&self) -> Option<usize> {
        let first = self.first_runnable()?;
        let tickets = self.queues.range(first..).map(|queue| &queue.ticket);
        let mut peers = tickets.take_while(|ticket| ticket.is_peer);
        Some(
            first
                + peers.position(|ticket| ticket.quota.has_room() && !self.occupied.contains(&ticket.job)).unwrap_or(0),
        )
    }

    fn take(&mut self, index: usize) -> (Runnable, Ticket) {
        let queue = &mut self.queues[index];
        let taken = (queue.tasks.pop_front().expect("no queue is empty"), queue.ticket.clone());
        self.fetches = if queue.kind == TaskKind::Fetching { self.fetches + 1 } else { 0 };
        if queue.tasks.is_empty() {
            self.queues.remove(index);
        }
        self.running += 1;
        self.occupied.push(taken.1.job);
        taken.1.quota.running.fetch_add(1, Relaxed);
        taken
    }
}

pub(super) struct ComputePool {
    /// This rank's share of the cores, which is the default size of a quota.
    share: usize,
    state: Mutex<PoolState>,
    /// This counts the moments at which work may have become available, so that a spinning thread can watch it without
    /// the lock.
    changes: AtomicU64,
    /// This counts finished polls, so that a stall of the whole pool can be noticed.
    progress: AtomicU64,
}

impl ComputePool {
    pub fn get() -> &'static Self {
        POOL.get_or(|| {
            let share = machine::core_share();
            let state = Mutex::new(PoolState { seats: share, ..PoolState::default() });
            Self { share, state, changes: AtomicU64::new(0), progress: AtomicU64::new(0) }
        })
    }

    pub fn progress(&self) -> u64 {
        self.progress.load(Relaxed)
    }

    pub fn note_progress(&self) {
        self.progress.fetch_add(1, Relaxed);
    }

    /// Tries again to start the first thread, if tasks wait for one.
    pub fn ensure_thread(&'static self) -> std::io::Result<()> {
        let mut state = lock(&self.state);
        if state.threads == 0 && !state.queues.is_empty() { self.start_thread(&mut state) } else { Ok(()) }
    }

    fn start_thread(&'static self, state: &mut PoolState) -> std::io::Result<()> {
        thread::Builder::new().name("zarrdirect".into()).spawn(|| self.work())?;
        state.threads += 1;
        state.searching += 1;
        Ok(())
    }

    pub fn is_busy(&self) -> bool {
        lock(&self.state).running > 0
    }

    /// Queues a task. A `resumed` task goes before its job's new ones, since it already holds memory or a descriptor.
    /// If `wake` is false, the caller must go on to call [`Self::help`].
    pub fn push(&'static self, ticket: &Ticket, task: Runnable, kind: TaskKind, resumed: bool, wake: bool) {
        let kind = if ticket.quota.is_cold() { kind } else { TaskKind::Computing };
        let mut state = lock(&self.state);
        let index = state.find(kind, ticket.job).unwrap_or_else(|index| {
            state.queues.insert(index, JobQueue { kind, ticket: ticket.clone(), tasks: VecDeque::new() });
            index
        });
        let tasks = &mut state.queues[index].tasks;
        if resumed {
            tasks.push_front(task)
        } else {
            tasks.push_back(task)
        }
        if wake {
            self.wake_a_thread(state);
        }
    }

    /// Runs tasks of `job` on this thread. It returns once the job is `done`, `until` has passed, or the job has had no
    /// runnable task for a moment.
    pub fn help(&'static self, job: u64, until: Instant, done: impl Fn() -> bool) {
        let mut state = lock(&self.state);
        while state.running < state.seats && !done() && Instant::now() < until {
            let own = state.find(TaskKind::Fetching, job).or_else(|_| state.find(TaskKind::Computing, job)).ok();
            if let Some(index) = own.filter(|&index| state.queues[index].ticket.quota.has_room()) {
                state = self.run(state, index);
                continue;
            }
            if state.first_runnable().is_some() {
                break;
            }
            // The seat is kept while spinning. Otherwise the job's last task would wake a thread that has no core to
            // run on.
            state.running += 1;
            let seen = self.changes.load(Relaxed);
            drop(state);
            let again = spin_until(|| done() || self.changes.load(Relaxed) != seen);
            state = lock(&self.state);
            state.running -= 1;
            if !again {
                break;
            }
        }
        self.wake_a_thread(state);
    }

    /// Wakes or starts a thread if tasks are runnable and no thread is looking for one. The woken thread wakes another
    /// if runnable tasks remain.
    fn wake_a_thread(&'static self, mut state: MutexGuard<'_, PoolState>) {
        if state.queues.is_empty() {
            return;
        }
        self.changes.fetch_add(1, Relaxed);
        if state.searching > 0 || state.first_runnable().is_none() {
            return;
        }
        if let Some(sleeper) = state.sleeping.pop() {
            state.searching += 1;
            drop(state);
            sleeper.unpark();
        } else if state.threads < state.seats {
            // If no thread can be started, the existing ones do the work. If there are none, the stall check reports
            // it.
            let _ = self.start_thread(&mut state);
        }
    }

    /// Runs the first task of a queue, without the lock.
    fn run(&'static self, mut state: MutexGuard<'static, PoolState>, index: usize) -> MutexGuard<'static, PoolState> {
        let (task, Ticket { job, quota, .. }) = state.take(index);
        self.wake_a_thread(state);
        task.run();
        self.note_progress();
        let mut state = lock(&self.state);
        state.running -= 1;
        let place = state.occupied.iter().position(|&occupied| occupied == job).expect("it was added");
        state.occupied.swap_remove(place);
        quota.running.fetch_sub(1, Relaxed);
        state
    }

    /// The loop of a pool thread.
    fn work(&'static self) {
        // zarrs calls rayon, whose global pool is dead after a fork and knows nothing of our limits. As the only
        // member of a pool of its own, this thread runs those calls in place.
        let _rayon = without_fork(|| rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build());
        let this = thread::current();
        let mut state = lock(&self.state);
        let mut may_spin = true;
        let mut idle_since = Instant::now();
        let mut placement = 0;
        loop {
            numa::follow(&mut placement);
            if let Some(index) = state.best_runnable() {
                state.searching -= 1;
                state = self.run(state, index);
                state.searching += 1;
                (may_spin, idle_since) = (true, Instant::now());
            } else if may_spin && state.searching == 1 {
                let seen = self.changes.load(Relaxed);
                drop(state);
                may_spin = spin_until(|| self.changes.load(Relaxed) != seen) && idle_since.elapsed() < SPIN;
                state = lock(&self.state);
            } else {
                state.searching -= 1;
                state.sleeping.push(this.clone());
                while state.sleeping.iter().any(|sleeper| sleeper.id() == this.id()) {
                    drop(state);
                    thread::park();
                    state = lock(&self.state);
                }
            }
        }
    }
}

/// Spins briefly until `ready`, and says whether that happened. It yields to any thread that wants the core.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !ready() {
        if start.elapsed() > SPIN {
            return false;
        }
        thread::yield_now();
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fetching_overtakes_only_within_its_own_quota_and_only_so_often() {
        let quotas =
            [(); 2].map(|()| Arc::new(ThreadQuota { threads: 8.into(), running: 0.into(), is_cold: true.into() }));
        let taken = |(job, quota): (u64, usize), fetches| {
            let queue = |kind, job, quota: usize| JobQueue {
                kind,
                ticket: Ticket { job, quota: quotas[quota].clone(), is_peer: false },
                tasks: [].into(),
            };
            let queues = [queue(TaskKind::Fetching, 5, 0), queue(TaskKind::Computing, job, quota)].into();
            let state = PoolState { queues, seats: 8, fetches, ..PoolState::default() };
            state.queues[state.best_runnable().unwrap()].kind
        };
        assert_eq!(taken((4, 0), 0), TaskKind::Fetching);
        assert_eq!(taken((4, 0), FETCHES_IN_A_ROW), TaskKind::Computing);
        assert_eq!(taken((4, 1), 0), TaskKind::Computing);
        assert_eq!(taken((6, 1), FETCHES_IN_A_ROW), TaskKind::Fetching);
    }

    #[test]
    fn a_thread_passes_over_an_occupied_job_only_for_a_free_peer() {
        let best = |peers: [bool; 3], occupied: &[u64]| {
            let quota = Arc::new(ThreadQuota { threads: 8.into(), running: 0.into(), is_cold: false.into() });
            let queue = |(job, is_peer)| JobQueue {
                kind: TaskKind::Computing,
                ticket: Ticket { job, quota: quota.clone(), is_peer },
                tasks: [].into(),
            };
            let queues = (0..).zip(peers).map(queue).collect();
            PoolState { queues, seats: 8, occupied: occupied.into(), ..PoolState::default() }.best_runnable()
        };
        assert_eq!(best([true; 3], &[]), Some(0));
        assert_eq!(best([true; 3], &[0, 1]), Some(2));
        assert_eq!(best([true; 3], &[0, 1, 2]), Some(0));
        assert_eq!(best([false, true, true], &[0]), Some(0));
        assert_eq!(best([true, false, true], &[0]), Some(0));
    }
}
