//! A set of tasks that end with their parent.

use std::{collections::VecDeque, task::Poll};

use async_task::Task;

use crate::error::Result;

/// Tasks of the current job, which are cancelled if this is dropped.
#[derive(Default)]
pub struct Tasks(VecDeque<Task<Result<()>>>);

impl Tasks {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn spawn(&mut self, future: impl Future<Output = Result<()>> + Send + 'static) {
        self.0.push_back(super::spawn(future));
    }

    /// Starts work that only computes. Tasks that lead up to a read from slow storage go before it.
    pub fn compute(&mut self, work: impl FnOnce() -> Result<()> + Send + 'static) {
        self.0.push_back(super::job::spawn_computing(work));
    }

    /// Polls `future` here and now, and makes it a task only if it must wait. That is for work too small for a task.
    pub async fn begin(&mut self, future: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
        let mut future = Box::pin(future);
        match futures_util::poll!(&mut future) {
            Poll::Ready(result) => return result,
            Poll::Pending => self.spawn(future),
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Waits for the oldest tasks until at most `most` are left.
    pub async fn drain_to(&mut self, most: usize) -> Result<()> {
        while self.0.len() > most {
            self.0.pop_front().expect("there are more than `most`").await?;
        }
        Ok(())
    }

    /// Waits for every task. The youngest tends to end last, so starting there suspends about once.
    pub async fn join(mut self) -> Result<()> {
        while let Some(task) = self.0.pop_back() {
            task.await?;
        }
        Ok(())
    }
}

/// Lets the tasks of older jobs run, shows progress, and ends the task here if its job has ended.
pub async fn yield_now() {
    let mut yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}
