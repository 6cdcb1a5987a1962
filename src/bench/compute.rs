//! Measures decoding and assembly on the CPU, from stored bytes that are already in memory.

use std::time::Instant;

use super::{
    measure::{PassResult, PassRunner, Trial, or_reason},
    report::{Counted, Stage},
    survey::{Survey, required},
};
use crate::{
    Stats,
    error::{Result, bail},
    runtime::JobHandle,
};

pub fn trials(survey: Option<&Survey>) -> Result<[Trial<'_>; 2]> {
    let trial = |stage, counts, work| Trial { stage, method: "CPU".into(), counts, cache: None, work };
    let decode = or_reason(required(survey).and_then(decode))?;
    let assemble = or_reason(required(survey).and_then(assemble))?;
    Ok([trial(Stage::CpuDecode, Counted::Decoded, decode), trial(Stage::CpuAssembly, Counted::Delivered, assemble)])
}

fn replay(survey: &Survey, assemble: bool, deadline: Instant) -> Result<Stats> {
    let engine = &survey.workload.array.engine;
    let work = survey.replay.clone().run(assemble, deadline);
    JobHandle::start(&engine.context().quota, engine.settings.timeout, work).wait()
}

fn decode(survey: &Survey) -> Result<PassRunner<'_>> {
    if !survey.replay.decodes() {
        bail!(Unsupported, "no chunk needs decoding");
    }
    Ok(Box::new(|deadline| replay(survey, false, deadline).map(|stats| PassResult::of(stats.bytes_decoded))))
}

/// Prepares the assembly stage. In a real read, assembly finds its input in the core's cache because decoding has just
/// put it there. So this stage decodes too, but times only the assembly.
fn assemble(survey: &Survey) -> Result<PassRunner<'_>> {
    if replay(survey, true, Instant::now())?.assemble_seconds == 0.0 {
        bail!(Unsupported, "none is needed, since each piece is read or decoded straight into its place");
    }
    Ok(Box::new(|deadline| {
        let stats = replay(survey, true, deadline)?;
        let seconds = stats.assemble_seconds / survey.replay.threads() as f64;
        Ok(PassResult { seconds: Some(seconds), ..PassResult::of(stats.bytes_delivered) })
    }))
}
