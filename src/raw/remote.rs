//! An object on a server, which transfers can read.

use std::{sync::Arc, time::Duration};

use tokio::sync::OnceCell;

use super::{FileRange, quota};
use crate::{
    error::{Result, bail},
    io::{
        Opened,
        remote::{Remote, StorageOptions, shown},
    },
    memory::{Region, RegionMut},
    runtime::{JobHandle, PerProcess},
};

/// One object, which each process opens when it first needs it.
pub struct RemoteFile {
    pub(super) name: String,
    url: String,
    options: StorageOptions,
    timeout: Duration,
    opened: PerProcess<OnceCell<Opened>>,
}

impl RemoteFile {
    /// Describes the object at `url`, without making a request. `given` is as for
    /// [`OpenOptions::storage_options`](crate::OpenOptions::storage_options), and failed requests are retried within
    /// `timeout`.
    pub fn new(url: String, given: Vec<(String, String)>, timeout: Duration) -> Self {
        let mut options = StorageOptions::default();
        given.into_iter().for_each(|(name, value)| options.set(name, value));
        Self { name: shown(&url), url, options, timeout, opened: PerProcess::new() }
    }

    /// Opens the object if need be, and returns the size that it had then.
    pub fn size(self: &Arc<Self>) -> Result<u64> {
        let this = self.clone();
        JobHandle::start(quota(), self.timeout, async move { Ok(this.opened().await?.len()) }).wait()
    }

    async fn opened(&self) -> Result<&Opened> {
        let open = async || Remote::new(self.options.clone(), self.timeout).object(&self.url).await;
        self.opened.get().get_or_try_init(open).await
    }

    /// Opens the object for one transfer, if its server's headers cannot show a change. The transfer then reads from
    /// that, and checks at its end that what it read belongs together.
    pub(super) async fn open_recording(&self) -> Result<Option<Opened>> {
        Ok(self.opened().await?.recording_reads())
    }

    /// Fills `into`, from the `recording` of its transfer if that has one.
    pub(super) async fn read(&self, recording: Option<&Opened>, range: FileRange, into: Region) -> Result<()> {
        let opened = match recording {
            Some(recording) => recording,
            None => self.opened().await?,
        };
        if range.end() > opened.len() {
            bail!(
                InvalidArgument,
                "cannot read {}+{} bytes into a {} bytes file",
                range.offset,
                range.len,
                opened.len()
            );
        }
        // SAFETY: each range of a transfer has a place of its own.
        opened.read_into(&(range.offset..range.end()), unsafe { RegionMut::new(into) }).await.map(drop)
    }
}
