//! The threads and connections of a process. They start with its first remote request.
//!
//! Requests run here and not on the compute threads, so that bytes keep arriving while every core decodes.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::{future::OptionFuture, task::AtomicWaker};
use object_store::{ClientConfigKey, ClientOptions, client::HttpClient};
use tokio::{
    runtime::Runtime,
    sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit},
    task::JoinHandle,
};

use super::client;
use crate::{
    error::{Result, error},
    memory::Cache,
    runtime::{PerProcess, bug, lock, machine},
};

/// Each [`RequestQueue`] has at most this many requests in flight, and at most an eighth of the process's descriptors.
pub const REQUESTS: usize = 512;

/// A connection may buffer this much of an answer that nothing reads yet. So many may do that however small the budget
/// is.
const BUFFERED_BYTES: u64 = 512 << 10;
const LEAST_EARLY: u64 = 8;

/// The limit on the network's threads. One thread decrypts and copies about a gigabyte a second.
const THREADS: usize = 8;

/// This many clients with different settings keep their connections when no store uses them.
const CLIENTS: usize = 8;

/// An idle connection is closed after this long, just before S3 would close it.
const IDLE: Duration = Duration::from_secs(15);

/// How often, at most, arriving bytes wake the job that waits for them.
const BEAT: Duration = Duration::from_millis(20);

static NETWORK: PerProcess<OnceLock<Result<Network>>> = PerProcess::new();

pub struct Network {
    runtime: Runtime,
    early: Semaphore,
    reads: Semaphore,
    /// A counter that rises whenever any request makes progress.
    moved: AtomicU64,
    clients: Cache<(String, Vec<u8>), HttpClient>,
}

/// The queue in which a request waits for a connection. An early answer holds a connection while it waits for memory,
/// and a read holds memory while it waits for a connection, so in one queue they could deadlock.
#[derive(Clone, Copy)]
pub enum RequestQueue<'a> {
    /// The queue of requests whose answers are read later. The semaphore bounds them by their handle's memory, since a
    /// connection buffers some of its answer.
    Early(&'a Arc<Semaphore>),
    Reads,
}

/// The right to use one connection.
pub struct Permit {
    _connection: SemaphorePermit<'static>,
    _memory: Option<OwnedSemaphorePermit>,
}

/// Returns how many early answers fit in `memory`.
pub fn early_places(memory: u64) -> usize {
    (memory / BUFFERED_BYTES).clamp(LEAST_EARLY, REQUESTS as u64) as usize
}

fn requests() -> usize {
    (machine::descriptor_limit() / 8).clamp(1, REQUESTS)
}

impl Network {
    pub fn get() -> Result<&'static Self> {
        NETWORK.get().get_or_init(Self::start).as_ref().map_err(Clone::clone)
    }

    fn start() -> Result<Self> {
        // Installing fails if the program has chosen a provider already, which then serves as well.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let threads = machine::core_share().div_ceil(2).min(THREADS);
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(threads).max_blocking_threads(THREADS).thread_name("zarrdirect-net");
        Ok(Self {
            runtime: runtime
                .enable_all()
                .build()
                .map_err(|cause| error!(Limit, "cannot start a thread: {cause}").caused_by(cause))?,
            early: Semaphore::new(requests()),
            reads: Semaphore::new(requests()),
            moved: AtomicU64::new(0),
            clients: Cache::new((CLIENTS as u64) << 20),
        })
    }

    fn semaphores<'a>(&self, queue: RequestQueue<'a>) -> (&Semaphore, Option<&'a Arc<Semaphore>>) {
        match queue {
            RequestQueue::Early(own) => (&self.early, Some(own)),
            RequestQueue::Reads => (&self.reads, None),
        }
    }

    /// Runs `work` on the network's threads. Dropping the future cancels it.
    pub async fn run<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        work: impl FnOnce(Heartbeat) -> F,
    ) -> Result<T> {
        struct Cancel<T>(JoinHandle<T>);
        impl<T> Drop for Cancel<T> {
            fn drop(&mut self) {
                self.0.abort();
            }
        }
        let network = Self::get()?;
        let heartbeat = Heartbeat { network, job: Arc::new((AtomicWaker::new(), Mutex::new(Instant::now()))) };
        let mut task = Cancel(network.runtime.spawn(work(heartbeat.clone())));
        let joined = poll_fn(|context| {
            heartbeat.job.0.register(context.waker());
            Pin::new(&mut task.0).poll(context)
        });
        joined.await.map_err(|cause| match cause.try_into_panic() {
            Ok(panic) => bug(&*panic),
            Err(_) => error!(Interrupted, "the request was cancelled"),
        })?
    }

    /// Waits for `duration` on the network's timer. It may be awaited on any thread.
    pub async fn sleep(duration: Duration) -> Result<()> {
        let sleep = {
            let _runtime = Self::get()?.runtime.enter();
            tokio::time::sleep(duration)
        };
        sleep.await;
        Ok(())
    }

    /// Returns the client of [`client::connect`] for these settings, whose connections all stores share. Making a new
    /// one reads the system's certificates.
    pub fn client(&self, options: &ClientOptions, authorities: &[u8]) -> object_store::Result<HttpClient> {
        let key = (format!("{options:?}"), authorities.to_vec());
        if let Some(client) = self.clients.get(&key) {
            return Ok(client);
        }
        let client = client::connect(options, authorities)?;
        self.clients.insert(key, client.clone(), 1 << 20);
        Ok(client)
    }

    /// Returns the default settings, which a store's own override. Only the job's timeout bounds a request.
    pub fn client_options() -> ClientOptions {
        ClientOptions::new()
            .with_timeout_disabled()
            .with_pool_idle_timeout(IDLE)
            .with_pool_max_idle_per_host(2 * requests())
            .with_config(ClientConfigKey::UserAgent, concat!("zarrdirect/", env!("CARGO_PKG_VERSION")))
    }
}

/// A request's way to tell the job which waits for it that it is alive. Waking a job's task counts as that job's
/// progress.
#[derive(Clone)]
pub struct Heartbeat {
    network: &'static Network,
    /// The waker of the job's task, and when it was last woken.
    job: Arc<(AtomicWaker, Mutex<Instant>)>,
}

impl Heartbeat {
    pub fn beat(&self) {
        self.network.moved.fetch_add(1, Relaxed);
        self.wake();
    }

    fn wake(&self) {
        let mut last = lock(&self.job.1);
        if last.elapsed() >= BEAT {
            *last = Instant::now();
            self.job.0.wake();
        }
    }

    /// Waits for a permit of `queue`. The job is woken every `tick` while other requests make progress, since waiting
    /// behind those is no stall.
    pub async fn permit(&self, queue: RequestQueue<'_>, tick: Duration) -> Permit {
        let mut acquire = pin!(async {
            let (shared, own) = self.network.semaphores(queue);
            let own = OptionFuture::from(own.map(|own| own.clone().acquire_owned())).await.and_then(Result::ok);
            Permit { _connection: shared.acquire().await.expect("the semaphore is never closed"), _memory: own }
        });
        loop {
            let moved = self.network.moved.load(Relaxed);
            match tokio::time::timeout(tick, &mut acquire).await {
                Ok(permit) => return permit,
                Err(_) if moved != self.network.moved.load(Relaxed) => self.wake(),
                Err(_) => {}
            }
        }
    }

    /// Takes a permit of `queue`, if one is free now.
    pub fn spare_permit(&self, queue: RequestQueue<'_>) -> Option<Permit> {
        let (shared, own) = self.network.semaphores(queue);
        let own = own.map(|own| own.clone().try_acquire_owned()).transpose().ok()?;
        Some(Permit { _connection: shared.try_acquire().ok()?, _memory: own })
    }
}
