//! Decodes every chunk of an array, and finds the damaged ones.

use std::{collections::VecDeque, sync::Arc};

use super::Array;
use crate::{
    ErrorKind, cpu,
    error::{Error, Result},
    fetch::Source,
    runtime::{Pending, interrupted},
};

/// Objects under way at once, for each thread.
const OBJECTS_A_THREAD: usize = 4;

impl Array {
    /// Decodes each stored object on the CPU, and tells `report` the decoded bytes that it stands for and its faults.
    pub(crate) fn verify(&self, mut report: impl FnMut(u64, Vec<Error>)) -> Result<()> {
        let (context, timeout) = (self.engine.context(), self.engine.settings.timeout);
        let objects = |source: &Arc<Source>| {
            let (count, source) = (source.layout.objects.iter().product::<u64>(), source.clone());
            (0..count).map(move |object| (source.clone(), object, source.layout.bytes() / count))
        };
        let mut objects = self.joined.parts.iter().flat_map(|part| objects(&part.source));
        let mut under_way = VecDeque::new();
        loop {
            for (source, object, bytes) in
                objects.by_ref().take((OBJECTS_A_THREAD * context.lane.threads()).saturating_sub(under_way.len()))
            {
                under_way.push_back((
                    bytes,
                    Pending::start(&context.lane, timeout, cpu::verify(context.clone(), source, object)),
                ));
            }
            let Some((bytes, job)) = under_way.pop_front() else { return Ok(()) };
            interrupted()?;
            match job.wait() {
                Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
                faults => report(bytes, faults.unwrap_or_else(|error| vec![error])),
            }
        }
    }
}
