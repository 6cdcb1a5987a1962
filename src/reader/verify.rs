//! Decodes every chunk of an array, and finds the damaged ones.

use std::{collections::VecDeque, sync::Arc};

use super::{Array, join::Joined};
use crate::{
    ErrorKind, cpu,
    error::{Error, Result},
    fetch::{Guards, Source},
    runtime::{JobHandle, interrupted},
};

/// The objects that are under way at once for each thread.
const OBJECTS_PER_THREAD: usize = 4;

impl Array {
    /// Decodes every stored object on the CPU. For each one, `report` gets its share of the array's decoded bytes and
    /// its faults.
    pub(crate) fn verify(&self, mut report: impl FnMut(u64, Vec<Error>)) -> Result<()> {
        let context = self.engine.context();
        let timeout = self.engine.settings.timeout;
        let objects = |source: &Arc<Source>| {
            let count = source.layout.objects.iter().product::<u64>();
            let source = source.clone();
            (0..count).map(move |object| (source.clone(), object, source.layout.bytes() / count))
        };
        let mut sources: Vec<_> = self.joined.parts.iter().map(|part| part.source.clone()).collect();
        // Each store has its own copy of an array that lacks the joined dimension.
        for copy in self.copies.stored[sources.len()..].chunks(1) {
            match Joined::alone(&self.engine, &copy[0], self.joined.counters.clone()) {
                Ok(copy) => sources.push(copy.parts[0].source.clone()),
                Err(error) => report(0, vec![error]),
            }
        }
        let guards = Guards::of(&sources);
        let mut objects = sources.iter().flat_map(objects);
        let mut under_way = VecDeque::new();
        loop {
            for (source, object, bytes) in
                objects.by_ref().take((OBJECTS_PER_THREAD * context.quota.threads()).saturating_sub(under_way.len()))
            {
                under_way.push_back((
                    bytes,
                    JobHandle::start(&context.quota, timeout, cpu::verify(context.clone(), source, object)),
                ));
            }
            let Some((bytes, job)) = under_way.pop_front() else { break };
            interrupted()?;
            match job.wait() {
                Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
                faults => report(bytes, faults.unwrap_or_else(|error| vec![error])),
            }
        }
        match self.engine.wait(guards.run(async { Ok(()) })) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
            checked => report(0, checked.err().into_iter().collect()),
        }
        Ok(())
    }
}
