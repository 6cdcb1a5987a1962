//! A set of tasks that end with their parent.

use std::{collections::VecDeque, task::Poll};

use async_task::Task;

use crate::error::Result;

/// A set of tasks of the current job, oldest first. Dropping it cancels them.
#[derive(Default)]
pub struct Tasks(VecDeque<Task<Result<()>>>);

impl Tasks {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn spawn(&mut self, future: impl Future<Output = Result<()>> + Send + 'static) {
        self.0.push_back(super::spawn(future));
    }

    /// Starts a task that only computes. Tasks that lead up to a read from slow storage run before it.
    pub fn compute(&mut self, work: impl FnOnce() -> Result<()> + Send + 'static) {
        self.0.push_back(super::job::spawn_computing(work));
    }

    /// Polls `future` in the calling task, and gives it a task of its own only if it must wait. This suits work that
    /// costs less than a task does.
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

    /// Waits for every task. It starts with the newest, which tends to end last, so the caller is suspended about once.
    pub async fn join(mut self) -> Result<()> {
        while let Some(task) = self.0.pop_back() {
            task.await?;
        }
        Ok(())
    }
}

/// Suspends the task for a moment. That lets older jobs run, counts as progress, and stops the task if its job has
/// ended.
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
