//! Shows a command's progress and its result.

use std::{
    fmt,
    io::{self, Write},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::error::{Result, is_control};

/// The result of a command, as text or as JSON.
pub trait Report: Serialize + fmt::Display {
    /// The version of the JSON form, which changes only if a field goes or changes its meaning.
    const VERSION: u32 = 1;

    fn succeeded(&self) -> bool {
        true
    }
}

/// Prints reports, as text or as JSON.
#[derive(Clone, Copy)]
pub struct Printer {
    pub json: bool,
    /// This is true if an output file is standard output, which a report would corrupt.
    pub to_standard_error: bool,
}

impl Printer {
    /// Prints a report, and gives the command's exit status.
    pub fn print<R: Report>(self, report: &R) -> Result<u8> {
        #[derive(Serialize)]
        struct Versioned<'a, R> {
            version: u32,
            #[serde(flatten)]
            report: &'a R,
        }
        let text = match self.json {
            true => escape_controls(
                &serde_json::to_string_pretty(&Versioned { version: R::VERSION, report }).map_err(io::Error::from)?,
            ),
            false => report.to_string(),
        };
        let stream: &mut dyn Write = if self.to_standard_error { &mut io::stderr() } else { &mut io::stdout() };
        match writeln!(stream, "{}", text.trim_end()) {
            // The reader of a pipe, such as `head`, has all that it wants.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(u8::from(!report.succeeded())),
        }
    }
}

/// Escapes the control characters that JSON leaves alone but that a terminal obeys.
fn escape_controls(json: &str) -> String {
    json.chars().map(|c| if c > ' ' && is_control(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() }).collect()
}

/// Makes a progress bar for `bytes` of work. It is drawn on standard error if that is a terminal.
pub fn progress(bytes: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}");
    ProgressBar::new(bytes).with_style(style.expect("the template is valid")).with_finish(ProgressFinish::AndClear)
}

/// Formats lengths as Python writes a shape.
pub fn shape(lengths: &[u64]) -> String {
    let lengths: Vec<String> = lengths.iter().map(u64::to_string).collect();
    format!("({}{})", lengths.join(", "), if lengths.len() == 1 { "," } else { "" })
}
