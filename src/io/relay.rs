//! A store whose requests another thread answers, such as the event loop of a zarr-python store.
//!
//! A request is queued as a [`Call`], and a byte on a socket wakes the thread that serves the queue. None of this
//! crate's threads ever enters the other runtime, so none can wait for Python's GIL, at exit or after a fork. A call
//! that is never answered times out like any other read.

use std::{
    any::Any,
    collections::HashMap,
    io::{self, Read, Write},
    ops::Range,
    os::{
        fd::{AsRawFd, RawFd},
        unix::net::UnixStream,
    },
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::{Semaphore, oneshot};

use super::{FirstRead, MemoryObject, Object, OpenHint, Profile, Store};
use crate::{
    error::{Error, Result, bail, error},
    memory::RegionMut,
    runtime::{PerProcess, lock},
};

/// The calls of one store that are unanswered at once.
const CALLS_AT_ONCE: usize = 64;

/// The length that an object is given when its reader needs none, since a store may have to download all of
/// it to learn the real one. Bytes that were read from the object's end are the last of this length.
const UNKNOWN_LEN: u64 = 1 << 62;

static QUEUE: PerProcess<Result<Queue>> = PerProcess::new();

/// A request that waits for [`answer_call`].
pub struct Call {
    /// The number by which the call is answered.
    pub id: u64,
    /// What [`relayed_store`] was given.
    pub store: Arc<dyn Any + Send + Sync>,
    /// An object's key, or a folder's prefix.
    pub key: String,
    /// What is wanted of that key.
    pub question: Question,
}

/// What a [`Call`] asks for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Question {
    /// All bytes of the object.
    Whole,
    /// The bytes in this range, or those of them that the object has.
    Range(Range<u64>),
    /// So many bytes from the end, or all of a shorter object.
    Suffix(u64),
    /// The object's length, if that is cheap to learn.
    Len,
    /// The names in the folder.
    Folders,
}

/// What a [`Call`] is answered with.
pub enum Reply {
    /// The object is absent, its length is not cheap to learn, or the store cannot list.
    Nothing,
    /// The bytes that were asked for.
    Bytes(Vec<u8>),
    /// The object's length.
    Len(u64),
    /// The names in the folder.
    Names(Vec<String>),
}

struct Queue {
    state: Mutex<QueueState>,
    /// The two ends of the socket, which is readable while there is something for [`take_calls`].
    writer: UnixStream,
    reader: UnixStream,
}

#[derive(Default)]
struct QueueState {
    next_id: u64,
    new: Vec<Call>,
    /// The ids of calls that no read waits for any more.
    abandoned: Vec<u64>,
    waiting: HashMap<u64, oneshot::Sender<Result<Reply>>>,
    is_closed: bool,
}

impl Queue {
    fn get() -> Result<&'static Self> {
        let new = || -> io::Result<_> {
            let (writer, reader) = UnixStream::pair()?;
            writer.set_nonblocking(true).and(reader.set_nonblocking(true))?;
            Ok(Self { state: Mutex::default(), writer, reader })
        };
        QUEUE.get_or(|| Ok(new()?)).as_ref().map_err(Error::clone)
    }

    /// Wakes the serving thread, unless something that it has yet to take has done so.
    fn wake(&self, state: &MutexGuard<'_, QueueState>) {
        if state.new.len() + state.abandoned.len() == 1 {
            _ = (&self.writer).write(&[0]);
        }
    }

    async fn call(&'static self, store: Arc<dyn Any + Send + Sync>, key: &str, question: Question) -> Result<Reply> {
        struct AbandonOnDrop(&'static Queue, u64);
        impl Drop for AbandonOnDrop {
            fn drop(&mut self) {
                let mut state = lock(&self.0.state);
                if state.waiting.remove(&self.1).is_some() {
                    state.abandoned.push(self.1);
                    self.0.wake(&state);
                }
            }
        }
        let exiting = || error!(Interrupted, "its store cannot be called, since the program is exiting");
        let (sender, receiver) = oneshot::channel();
        let _abandon = {
            let mut state = lock(&self.state);
            if state.is_closed {
                return Err(exiting());
            }
            state.next_id += 1;
            let id = state.next_id;
            state.waiting.insert(id, sender);
            state.new.push(Call { id, store, key: key.to_owned(), question });
            self.wake(&state);
            AbandonOnDrop(self, id)
        };
        receiver.await.map_err(|_| exiting())?
    }
}

/// The descriptor that is readable while [`take_calls`] has something to give. A forked child has its own.
pub fn calls_descriptor() -> Result<RawFd> {
    Ok(Queue::get()?.reader.as_raw_fd())
}

/// Takes the new calls, and the ids of those whose answers are no longer wanted.
pub fn take_calls() -> Result<(Vec<Call>, Vec<u64>)> {
    let queue = Queue::get()?;
    let mut state = lock(&queue.state);
    _ = (&queue.reader).read(&mut [0]);
    Ok((std::mem::take(&mut state.new), std::mem::take(&mut state.abandoned)))
}

/// Answers the call `id`, if a read still waits for it.
pub fn answer_call(id: u64, reply: Result<Reply>) -> Result<()> {
    let sender = lock(&Queue::get()?.state).waiting.remove(&id);
    sender.into_iter().zip([reply]).for_each(|(sender, reply)| _ = sender.send(reply));
    Ok(())
}

/// Fails every call, now and from now on, since the thread that serves them is about to end.
pub fn refuse_calls() -> Result<()> {
    let mut state = lock(&Queue::get()?.state);
    state.is_closed = true;
    let waiting = std::mem::take(&mut state.waiting);
    drop((state, waiting));
    Ok(())
}

/// A store whose requests become calls about `store`. Messages call it `name`.
pub fn relayed_store(name: String, store: Arc<dyn Any + Send + Sync>) -> Arc<dyn Store> {
    Arc::new(RelayedStore { name, caller: Arc::new(Caller { store, turns: PerProcess::new() }) })
}

struct Caller {
    store: Arc<dyn Any + Send + Sync>,
    turns: PerProcess<Semaphore>,
}

impl Caller {
    async fn call(&self, key: &str, question: Question) -> Result<Reply> {
        let _turn = self.turns.get_or(|| Semaphore::new(CALLS_AT_ONCE)).acquire().await;
        Queue::get()?.call(self.store.clone(), key, question).await
    }

    async fn get(&self, key: &str, question: Question) -> Result<Option<Vec<u8>>> {
        Ok(if let Reply::Bytes(bytes) = self.call(key, question).await? { Some(bytes) } else { None })
    }
}

struct RelayedStore {
    name: String,
    caller: Arc<Caller>,
}

impl RelayedStore {
    async fn open_object(&self, key: &str, hint: OpenHint) -> Result<Option<Box<dyn Object>>> {
        let partial = |len, first| -> Box<dyn Object> {
            Box::new(Partial {
                caller: self.caller.clone(),
                key: key.to_owned(),
                len,
                first,
                has_read_more: false.into(),
            })
        };
        let (question, start, count) = match (hint.first, hint.needs_no_len) {
            (FirstRead::Prefix(count @ 1..), true) => (Question::Range(0..count), 0, count),
            (FirstRead::Suffix(count @ 1..), true) => {
                (Question::Suffix(count), UNKNOWN_LEN.saturating_sub(count), count)
            }
            (FirstRead::Whole | FirstRead::PrefixThenRest(_), _) => (Question::Whole, 0, u64::MAX),
            _ => match self.caller.call(key, Question::Len).await? {
                Reply::Len(len) => return Ok(Some(partial(len, None))),
                _ => (Question::Whole, 0, u64::MAX),
            },
        };
        let Some(bytes) = self.caller.get(key, question.clone()).await? else { return Ok(None) };
        // Any other count is the whole object: a short one, or one from a store that ignores ranges.
        Ok(Some(match bytes.len() as u64 == count {
            true => partial(UNKNOWN_LEN, Some(FirstAnswer { question, start, bytes })),
            false => Box::new(MemoryObject::new(bytes)),
        }))
    }
}

impl Store for RelayedStore {
    fn name(&self) -> &str {
        &self.name
    }

    fn profile(&self) -> Profile {
        // Its objects have no times, so only a look at the metadata after each request notices a rewritten array.
        Profile { remote: false, ..Profile::REMOTE }
    }

    fn open<'a>(&'a self, key: &'a str, hint: OpenHint) -> BoxFuture<'a, Result<Option<Box<dyn Object>>>> {
        self.open_object(key, hint).boxed()
    }

    fn folders<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Option<Vec<String>>>> {
        let names = |reply| if let Reply::Names(names) = reply { Some(names) } else { None };
        self.caller.call(prefix, Question::Folders).map(move |reply| reply.map(names)).boxed()
    }
}

/// An object that is read by ranges.
struct Partial {
    caller: Arc<Caller>,
    key: String,
    len: u64,
    first: Option<FirstAnswer>,
    has_read_more: AtomicBool,
}

/// The bytes that came with an opening, which are a shard's index.
struct FirstAnswer {
    question: Question,
    start: u64,
    bytes: Vec<u8>,
}

impl Object for Partial {
    fn len(&self) -> u64 {
        self.len
    }

    fn read_cached(&self, offset: u64, into: &mut [u8]) -> bool {
        let held = |first: &'_ FirstAnswer| offset.checked_sub(first.start).map(|start| start as usize);
        let bytes = self.first.as_ref().and_then(|first| first.bytes.get(held(first)?..)?.get(..into.len()));
        bytes.map(|bytes| into.copy_from_slice(bytes)).is_some()
    }

    fn read_into(&self, offset: u64, into: RegionMut) -> BoxFuture<'_, Result<RegionMut>> {
        async move {
            let count = self.len.saturating_sub(offset).min(into.len() as u64);
            let mut into = into.truncated(count as usize);
            if count == 0 || self.read_cached(offset, &mut into) {
                return Ok(into);
            }
            self.has_read_more.store(true, Relaxed);
            let range = offset..offset + count;
            let bytes = self.caller.get(&self.key, Question::Range(range.clone())).await?;
            let bytes = bytes.ok_or_else(|| error!(Io, "it was deleted while it was being read"))?;
            if bytes.len() != into.len() {
                bail!(Corrupt, "its store gives {} bytes for the range {range:?}", bytes.len());
            }
            into.copy_from_slice(&bytes);
            Ok(into)
        }
        .boxed()
    }

    /// A shard that was replaced after its index was read would be cut at the wrong places, so the index is read again.
    fn has_changed(&self) -> BoxFuture<'_, Result<bool>> {
        async {
            let Some(first) = self.first.as_ref().filter(|_| self.has_read_more.load(Relaxed)) else {
                return Ok(false);
            };
            Ok(self.caller.get(&self.key, first.question.clone()).await?.as_ref() != Some(&first.bytes))
        }
        .boxed()
    }
}

#[cfg(test)]
mod tests {
    use std::{thread, time::Duration};

    use super::*;
    use crate::io::conformance;

    #[test]
    fn a_relayed_store_passes_the_suite() {
        let data: Vec<u8> = (0..300_000usize).map(|index| (index ^ index >> 8) as u8).collect();
        let contents = [("t/zarr.json", &data[..5]), ("t/c/0", &data[..]), ("empty", &[])];
        let reply = |Call { key, question, .. }: &Call| {
            let Some((_, bytes)) = contents.iter().find(|(name, _)| name == key) else { return Reply::Nothing };
            let len = bytes.len() as u64;
            let range = match question {
                Question::Range(range) => range.start.min(len)..range.end.min(len),
                Question::Suffix(count) => len.saturating_sub(*count)..len,
                Question::Len => return Reply::Len(len),
                _ => 0..len,
            };
            Reply::Bytes(bytes[range.start as usize..range.end as usize].to_vec())
        };
        thread::scope(|scope| {
            let suite = scope.spawn(|| conformance::check(relayed_store("relayed".into(), Arc::new(())), &contents));
            while !suite.is_finished() {
                take_calls().unwrap().0.iter().for_each(|call| answer_call(call.id, Ok(reply(call))).unwrap());
                thread::sleep(Duration::from_micros(100));
            }
        });
    }
}
