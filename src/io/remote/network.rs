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

/// The most requests of each [`Queue`] in flight, unless that is more than an eighth of the process's descriptors.
pub const REQUESTS: usize = 512;

/// What a connection may buffer of an answer that nothing reads yet, and how many may do so however small the budget.
const BUFFERED_BYTES: u64 = 512 << 10;
const LEAST_EARLY: u64 = 8;

/// The most threads. One decrypts and copies about a gigabyte a second.
const THREADS: usize = 8;

/// Clients with different settings that keep their connections when no store uses them.
const CLIENTS: usize = 8;

/// Just short of when S3 closes an idle connection.
const IDLE: Duration = Duration::from_secs(15);

/// How often, at most, arriving bytes wake the job that waits for them.
const BEAT: Duration = Duration::from_millis(20);

static NETWORK: PerProcess<OnceLock<Result<Network>>> = PerProcess::new();

pub struct Network {
    runtime: Runtime,
    early: Semaphore,
    reads: Semaphore,
    /// Rises whenever any request makes progress.
    moved: AtomicU64,
    clients: Cache<(String, Vec<u8>), HttpClient>,
}

/// An early request's answer waits for memory, and a read holds memory. In one queue they would wait for each other.
#[derive(Clone, Copy)]
pub enum Queue<'a> {
    /// With the places that its handle's memory allows, since the answer's connection buffers some of it.
    Early(&'a Arc<Semaphore>),
    Reads,
}

/// The right to one connection.
pub struct Permit {
    _connection: SemaphorePermit<'static>,
    _memory: Option<OwnedSemaphorePermit>,
}

/// How many early answers fit in `memory`.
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
        // It fails if the program has chosen a provider already, which then serves as well.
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

    fn semaphores<'a>(&self, queue: Queue<'a>) -> (&Semaphore, Option<&'a Arc<Semaphore>>) {
        match queue {
            Queue::Early(own) => (&self.early, Some(own)),
            Queue::Reads => (&self.reads, None),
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

    /// The client of [`client::connect`], whose connections all stores share. Making one reads the system's certificates.
    pub fn client(&self, options: &ClientOptions, authorities: &[u8]) -> object_store::Result<HttpClient> {
        let key = (format!("{options:?}"), authorities.to_vec());
        if let Some(client) = self.clients.get(&key) {
            return Ok(client);
        }
        let client = client::connect(options, authorities)?;
        self.clients.insert(key, client.clone(), 1 << 20);
        Ok(client)
    }

    /// The settings that a store's own are laid over. Only the job's timeout bounds a request that keeps moving.
    pub fn client_options() -> ClientOptions {
        ClientOptions::new()
            .with_timeout_disabled()
            .with_pool_idle_timeout(IDLE)
            .with_pool_max_idle_per_host(2 * requests())
            .with_config(ClientConfigKey::UserAgent, concat!("zarrdirect/", env!("CARGO_PKG_VERSION")))
    }
}

/// Tells the job that waits for a request that the request is alive. Waking a job's task counts as its progress.
#[derive(Clone)]
pub struct Heartbeat {
    network: &'static Network,
    /// The task, and when it was last woken.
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

    /// Waits for a place in `queue`, looking up every `tick`. To queue behind requests that move is not to stall.
    pub async fn permit(&self, queue: Queue<'_>, tick: Duration) -> Permit {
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

    /// A place in `queue`, if one is free now.
    pub fn spare_permit(&self, queue: Queue<'_>) -> Option<Permit> {
        let (shared, own) = self.network.semaphores(queue);
        let own = own.map(|own| own.clone().try_acquire_owned()).transpose().ok()?;
        Some(Permit { _connection: shared.try_acquire().ok()?, _memory: own })
    }
}
