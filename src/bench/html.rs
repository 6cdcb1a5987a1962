//! Renders a report as one page with charts. The page has no script and loads nothing, and its security policy forbids
//! both.

use std::fmt::{self, Display, Formatter};

use super::{
    report::{Figure, Latency, Pipeline, Report, Stage, SweepPoint, ratio},
    text::{bytes, rate, time},
};
use crate::error::Printable;

/// Escapes text for use within an element or a quoted attribute.
struct Escaped<'a>(&'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&quick_xml::escape::escape(Printable(self.0).to_string()))
    }
}

/// Returns the part of a chart's width that `value` takes, if `most` takes all of it.
fn percent(value: f64, most: f64) -> String {
    format!("{:.2}%", 100.0 * ratio(value, most).min(1.0))
}

impl Report {
    pub fn html(&self) -> String {
        fmt::from_fn(|f| self.page(f)).to_string()
    }

    fn page(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "<!doctype html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">")?;
        writeln!(f, r#"<meta name="viewport" content="width=device-width, initial-scale=1">"#)?;
        writeln!(
            f,
            r#"<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"#
        )?;
        writeln!(f, "<title>zarrdirect bench: {}</title>", Escaped(&self.subject.path))?;
        writeln!(f, "<style>\n{}</style>\n</head>\n<body>\n<h1>zarrdirect bench</h1>", include_str!("page.css"))?;
        writeln!(f, r#"<p class="verdict">{}</p>"#, Escaped(&self.verdict.sentence))?;
        if let Some(expectation) = &self.expectation {
            let class = if expectation.met { "verdict met" } else { "verdict" };
            writeln!(f, r#"<p class="{class}">{}</p>"#, Escaped(&expectation.sentence))?;
        }
        list(f, &self.description())?;
        if !self.sweep.is_empty() {
            self.sweep_chart(f)?;
        }
        self.stage_chart(f)?;
        if let Some(pipeline) = &self.pipeline {
            writeln!(f, r#"<div class="columns"><section>"#)?;
            flow_chart(f, pipeline)?;
            writeln!(f, "</section><section>")?;
            latency_chart(f, &pipeline.latency)?;
            writeln!(f, "</section></div>")?;
        }
        if !self.skipped.is_empty() {
            writeln!(f, "<h2>Not measured</h2>\n<ul>")?;
            for (names, reason) in self.absences() {
                writeln!(f, "<li>{}: <small>{}</small></li>", Escaped(&names), Escaped(reason))?;
            }
            writeln!(f, "</ul>")?;
        }
        writeln!(f, "<footer>zarrdirect {}</footer>\n</body>\n</html>", Escaped(&self.zarrdirect))
    }

    fn sweep_chart(&self, f: &mut Formatter) -> fmt::Result {
        let most = 1.1 * self.sweep_scale();
        let line = if self.expectation.is_some() { " The dashed line is the expected rate." } else { "" };
        write!(f, r#"<h2>{}</h2><p class="note">A bar is the rate of a sweep's pair. "#, self.sweep_heading())?;
        writeln!(f, "The times are percentiles of the latency of one read.{line}</p>")?;
        write!(f, r#"<div class="scroll"><table><tr><th>method"#)?;
        SweepPoint::HEADINGS.iter().try_for_each(|heading| write!(f, r#"<th class="number">{heading}"#))?;
        writeln!(f, "<th></tr>")?;
        for point in &self.sweep {
            let class = if self.is_best_of_sweep(point) { "best" } else { "stage" };
            write!(f, r#"<tr class="{class}"><td>{}"#, Escaped(&point.method))?;
            point.cells().iter().try_for_each(|cell| write!(f, r#"<td class="number">{cell}"#))?;
            bar(f, point.bytes_per_second, most)?;
            self.expectation.iter().try_for_each(|it| dashed_line(f, it.expected_bytes_per_second, most))?;
            writeln!(f, "</svg></tr>")?;
        }
        writeln!(f, "</table></div>")
    }

    fn stage_chart(&self, f: &mut Formatter) -> fmt::Result {
        let ceilings = |figure: &Figure| {
            let scale = ratio(figure.ceiling, figure.bytes_per_second);
            figure.repeats.iter().map(|rate| rate * scale).collect::<Vec<_>>()
        };
        let most = 1.1 * self.scale();
        let whole = self.best(Stage::Pipeline);
        write!(
            f,
            r#"<h2>Each stage alone</h2><p class="note">A bar is the stage's ceiling: the delivered bytes a second "#
        )?;
        let line = if whole.is_some() { ", and the dashed line is the whole pipeline" } else { "" };
        writeln!(f, "that it would allow if the others took no time. Dots are its repeats{line}.</p>")?;
        write!(f, r#"<div class="scroll"><table><tr><th>Stage<th>Method<th class="number">Rate<th>"#)?;
        writeln!(f, r#"<th class="number">Spread<th class="number">Cores<th class="number">Ceiling<th></tr>"#)?;
        for figure in &self.stages {
            let is_limit = self
                .verdict
                .limiting_stage
                .and_then(|stage| self.best(stage))
                .is_some_and(|best| std::ptr::eq(best, figure));
            let class = match figure.stage {
                Stage::Pipeline | Stage::WarmPipeline => "whole",
                _ if is_limit => "limit",
                _ => "stage",
            };
            write!(f, r#"<tr class="{class}"><td>{}<td>{}"#, Escaped(figure.stage.label()), Escaped(&figure.method))?;
            write!(
                f,
                r#"<td class="number">{}<td><small>{}</small>"#,
                rate(figure.bytes_per_second),
                figure.counts.label()
            )?;
            write!(f, r#"<td class="number">{:.0}%<td class="number">{:.1}"#, 100.0 * figure.spread, figure.cores)?;
            write!(f, r#"<td class="number">{}"#, rate(figure.ceiling))?;
            bar(f, figure.ceiling, most)?;
            for ceiling in ceilings(figure).into_iter().filter(|ceiling| *ceiling <= most) {
                write!(f, r#"<circle cx="{}" cy="9" r="2.5"/>"#, percent(ceiling, most))?;
            }
            whole.iter().try_for_each(|whole| dashed_line(f, whole.ceiling, most))?;
            writeln!(f, "</svg></tr>")?;
        }
        writeln!(f, "</table></div>")
    }
}

fn list(f: &mut Formatter, entries: &[(&str, String)]) -> fmt::Result {
    writeln!(f, "<dl>")?;
    entries.iter().try_for_each(|(name, value)| writeln!(f, "<dt>{name}</dt><dd>{}</dd>", Escaped(value)))?;
    writeln!(f, "</dl>")
}

/// Writes a table cell with a bar. The caller adds to its SVG element and closes it.
fn bar(f: &mut Formatter, value: f64, most: f64) -> fmt::Result {
    let width = percent(value, most);
    write!(f, r#"<td class="chart"><svg height="18" aria-hidden="true"><rect width="{width}" height="18" rx="2"/>"#)?;
    f.write_str(if value > most {
        r#"<text class="cut" x="100%" dx="-6" y="13" text-anchor="end">off the scale</text>"#
    } else {
        ""
    })
}

/// Draws a line across a bar's cell at `value`.
fn dashed_line(f: &mut Formatter, value: f64, most: f64) -> fmt::Result {
    write!(f, r#"<line x1="{0}" x2="{0}" y1="-8" y2="26"/>"#, percent(value, most))
}

fn flow_chart(f: &mut Formatter, pipeline: &Pipeline) -> fmt::Result {
    let most = pipeline.flows().map(|(_, count)| count).into_iter().fold(0.0, f64::max);
    writeln!(f, r#"<h2>Bytes through the pipeline</h2><div class="scroll"><table>"#)?;
    for (name, count) in pipeline.flows() {
        let rate = rate(ratio(count, pipeline.seconds));
        write!(f, r#"<tr><td>{name}<td class="number">{}<td class="number">{rate}"#, bytes(count))?;
        bar(f, count, most)?;
        writeln!(f, "</svg></tr>")?;
    }
    writeln!(f, "</table></div>")?;
    list(f, &pipeline.facts())
}

fn latency_chart(f: &mut Formatter, latency: &Latency) -> fmt::Result {
    /// The top and the foot of the bars, in pixels.
    const PLOT: (f64, f64) = (40.0, 170.0);
    let bins = latency.histogram.len() as f64;
    let most = latency.histogram.iter().copied().max().unwrap_or(0) as f64;
    writeln!(f, r#"<h2>Batch latency</h2><svg height="195" role="img" aria-label="Batches by their latency">"#)?;
    for (bin, &count) in latency.histogram.iter().enumerate().filter(|(_, count)| **count > 0) {
        let height = (ratio(count as f64, most) * (PLOT.1 - PLOT.0)).max(2.0);
        let x = percent(bin as f64, bins);
        let y = PLOT.1 - height;
        let width = percent(0.85, bins);
        writeln!(f, r#"<rect x="{x}" y="{y:.1}" width="{width}" height="{height:.1}"><title>{count}</title></rect>"#)?;
    }
    for (name, seconds, y) in [("median", latency.median_seconds, 32), ("99th percentile", latency.p99_seconds, 14)] {
        let x = percent(seconds, latency.max_seconds);
        let (anchor, shift) = if 2.0 * seconds > latency.max_seconds { ("end", -5) } else { ("start", 5) };
        write!(f, r#"<line x1="{x}" x2="{x}" y1="{}" y2="{}"/>"#, y - 10, PLOT.1)?;
        writeln!(f, r#"<text x="{x}" dx="{shift}" y="{y}" text-anchor="{anchor}">{name} {}</text>"#, time(seconds))?;
    }
    write!(f, r#"<rect y="{}" width="100%" height="1"/><text y="188">0</text>"#, PLOT.1)?;
    writeln!(f, r#"<text x="100%" y="188" text-anchor="end">{}</text></svg>"#, time(latency.max_seconds))
}

#[cfg(test)]
mod tests {
    use crate::bench::report::tests::example;

    #[test]
    fn text_from_a_store_or_a_driver_stays_text() {
        const MARKUP: &str = "</title><script>alert('&')</script>";
        let mut report = example();
        let array = report.subject.array.as_mut().unwrap();
        report.machine.gpus = vec![MARKUP.into()];
        for text in [&mut report.subject.path, &mut array.name, &mut array.codecs, &mut report.skipped[0].reason] {
            *text = MARKUP.into();
        }
        let page = report.html();
        assert!(!page.contains("<script"));
        assert_eq!(page.matches("&lt;script&gt;alert(&apos;&amp;&apos;)").count(), 6);
    }
}
