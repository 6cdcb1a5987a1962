//! Shows on standard error how far an epoch is: as a bar on a terminal, and as a line now and then in a log.

use std::{
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

/// How often the bar's figures change, and how often a log gets a line.
const BAR_PERIOD: Duration = Duration::from_millis(200);
const LOG_PERIOD: Duration = Duration::from_secs(30);

/// The display of one pass over an epoch.
pub struct Progress {
    bar: Option<ProgressBar>,
    epoch: u64,
    done: u64,
    batches: u64,
    bytes: u64,
    waited: Duration,
    began: Instant,
    shown: Instant,
}

impl Progress {
    pub fn new(epoch: u64, done: u64, batches: u64) -> Self {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} batches, {msg}, {eta} left");
        let bar = style.ok().filter(|_| io::stderr().is_terminal()).map(|style| {
            let bar = ProgressBar::new(batches).with_style(style).with_prefix(format!("epoch {epoch}"));
            bar.with_position(done).with_finish(ProgressFinish::Abandon)
        });
        let now = Instant::now();
        Self { bar, epoch, done, batches, bytes: 0, waited: Duration::ZERO, began: now, shown: now }
    }

    /// Counts a batch of so many bytes, and updates the display if that is due. The caller `waited` for the batch, and
    /// so many batches are `left` after it.
    pub fn advance(&mut self, bytes: usize, waited: Duration, left: u64) {
        self.done = self.batches - left;
        self.bytes += bytes as u64;
        self.waited += waited;
        if self.done < self.batches && self.shown.elapsed() < if self.bar.is_some() { BAR_PERIOD } else { LOG_PERIOD } {
            return;
        }
        self.shown = Instant::now();
        let seconds = self.began.elapsed().as_secs_f64().max(f64::MIN_POSITIVE);
        let rate = HumanBytes((self.bytes as f64 / seconds) as u64);
        let share = self.waited.as_secs_f64() / seconds;
        let figures = format!("{rate}/s, waiting {:.0}% of the time", 100.0 * share);
        match &self.bar {
            Some(bar) => {
                bar.set_message(figures);
                bar.set_position(self.done);
            }
            // A closed log is no reason to stop training.
            None => {
                drop(writeln!(io::stderr(), "epoch {}: {}/{} batches, {figures}", self.epoch, self.done, self.batches))
            }
        }
    }
}
