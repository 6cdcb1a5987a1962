//! Shows how far a run has come, on standard error.

use std::{
    io::Write,
    sync::Mutex,
    time::{Duration, Instant},
};

use indicatif::{DecimalBytes, HumanDuration, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use crate::runtime::lock;

/// The time between two lines where standard error is no terminal, such as a batch job's log.
const LINE_INTERVAL: Duration = Duration::from_secs(30);

pub struct Progress {
    bar: ProgressBar,
    /// When the last line was printed, if lines are printed.
    last_line: Option<Mutex<Instant>>,
}

impl Progress {
    /// Starts counting towards `bytes`. Nothing is printed unless `is_shown`.
    pub fn new(bytes: u64, is_shown: bool) -> Self {
        let target = if is_shown { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        let template = "{wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}";
        let bar = ProgressBar::with_draw_target(Some(bytes), target)
            .with_style(ProgressStyle::with_template(template).expect("the template is valid"))
            .with_finish(ProgressFinish::AndClear);
        bar.tick();
        Self { last_line: (is_shown && bar.is_hidden()).then(|| Instant::now().into()), bar }
    }

    pub fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
        if let Some(mut last) = self.last_line.as_ref().map(lock).filter(|last| last.elapsed() >= LINE_INTERVAL) {
            *last = Instant::now();
            let done = DecimalBytes(self.bar.position());
            let all = DecimalBytes(self.bar.length().unwrap_or_default());
            let _ = writeln!(std::io::stderr(), "repack: {done} of {all}, {} left", HumanDuration(self.bar.eta()));
        }
    }
}
