//! Decoding and assembly on the CPU, from stored bytes that are in memory.

use std::time::Instant;

use super::{
    measure::{Pass, Trial, Work, or_reason},
    report::{Counted, Stage},
    survey::{Survey, needed},
};
use crate::{
    Stats,
    error::{Result, bail},
    runtime::JobHandle,
};

pub fn trials(survey: Option<&Survey>) -> Result<[Trial<'_>; 2]> {
    let trial = |stage, counts, work| Trial { stage, method: "CPU".into(), counts, cache: None, work };
    let decode = or_reason(needed(survey).and_then(decode))?;
    let assemble = or_reason(needed(survey).and_then(assemble))?;
    Ok([trial(Stage::CpuDecode, Counted::Decoded, decode), trial(Stage::CpuAssembly, Counted::Delivered, assemble)])
}

fn replay(survey: &Survey, assemble: bool, deadline: Instant) -> Result<Stats> {
    let engine = &survey.workload.array.engine;
    let work = survey.replay.clone().run(assemble, deadline);
    JobHandle::start(&engine.context().quota, engine.settings.timeout, work).wait()
}

fn decode(survey: &Survey) -> Result<Work<'_>> {
    if !survey.replay.decodes() {
        bail!(Unsupported, "no chunk needs decoding");
    }
    Ok(Box::new(|deadline| replay(survey, false, deadline).map(|stats| Pass::of(stats.bytes_decoded))))
}

/// Assembly reads what decoding has just left in a core's cache, so it follows decoding here too, and is timed apart.
fn assemble(survey: &Survey) -> Result<Work<'_>> {
    if replay(survey, true, Instant::now())?.assemble_seconds == 0.0 {
        bail!(Unsupported, "none is needed, since each piece is read or decoded straight into its place");
    }
    Ok(Box::new(|deadline| {
        let stats = replay(survey, true, deadline)?;
        let seconds = stats.assemble_seconds / survey.replay.threads() as f64;
        Ok(Pass { seconds: Some(seconds), ..Pass::of(stats.bytes_delivered) })
    }))
}
