//! Decodes every chunk of one object in full, to find the damaged ones.

use std::sync::Arc;

use super::{chunk, scratch};
use crate::{
    error::{Error, Result},
    fetch::{LocalStats, ObjectPieces, Opening, ReadContext, Source},
    memory::Buffer,
    plan::{AxisSelection, Indices, Planner, Read, pieces::PieceKind},
    runtime::yield_now,
};

/// Reads and decodes the object, and returns an error for each damaged chunk. A fault that hides the chunks, such as a
/// damaged shard index, fails the whole call.
pub async fn verify(context: Arc<ReadContext>, source: Arc<Source>, object: u64) -> Result<Vec<Error>> {
    let layout = &source.layout;
    let axes = layout
        .object_extent(object)
        .map(|extent| AxisSelection::new(Indices::range(extent.start, extent.end - extent.start, 1)));
    let mut faults = Vec::new();
    for plan in Planner::new(vec![layout.clone()], vec![Read::dense(axes.collect(), 0)]) {
        let found = ObjectPieces::open(&context, source.clone(), Arc::new(plan), Opening::alone(0), u64::MAX).await?;
        for piece in &found.pieces {
            let len = piece.decoded_bytes(&found.plan);
            let _memory = context.budget.lease(piece.stored.end - piece.stored.start + len as u64).await;
            let checked = found.read(piece.stored.clone()).await.and_then(|stored| match piece.kind {
                PieceKind::Raw => Ok(()),
                _ => scratch::with(|scratch| {
                    chunk::decode(&mut scratch.decoder, layout, object, &stored, &mut Buffer::new(len)?)
                }),
            });
            faults.extend(checked.err().map(|error| found.with_location(piece.chunk as usize, error)));
            yield_now().await;
        }
        if let Some(opened) = found.opened.as_ref().filter(|_| faults.is_empty()) {
            opened.check_unchanged().await?;
        }
        source.counters.add(LocalStats {
            chunks_cpu: (found.plan.chunks.len() - found.absent.len()) as u64,
            ..LocalStats::default()
        });
    }
    Ok(faults)
}
