//! The first stage of a batch: which samples it holds.
//!
//! The sampler walks the order ahead of the caller, from one epoch into the next. It is the only stage that advances a
//! cursor, and it does no I/O. Its *time* is the number of samples that it has handed out.

use std::{ops::Range, sync::Arc};

use super::{
    order::{Cursor, Order, Walk},
    sample::Sample,
};

/// Before the caller begins an epoch, at most one part in this many of it is handed out, since it may never be begun.
const NEXT_EPOCH_SHARE: u64 = 16;

/// Once the caller has had several epochs, the sampler may run ahead by that share of all but one of them. For slow
/// storage it uses this larger share, since each epoch would otherwise begin with a wait for the network.
const NEXT_REMOTE_EPOCH_SHARE: u64 = 4;

/// For each sample that it hands out, the sampler visits this many samples of the next window. Early windows double in
/// size, and the next one should be loaded a little before it is needed.
const LOOKAHEAD_PACE: u64 = 3;

/// A GPU decodes many chunks at once, so for a GPU the next window is looked at in this many large parts.
const GPU_LOOKAHEAD_PARTS: u64 = 4;

/// The samples of one batch.
#[derive(Debug, Clone)]
pub struct BatchSpec {
    pub samples: Vec<Sample>,
    /// The sampler's time before this batch.
    pub start: u64,
    /// For each sample, the time at which its window ends, until which its tiles should stay in the shuffle buffer.
    /// The list is empty if there is no shuffle buffer.
    pub needed_until: Vec<u64>,
    /// Where the caller is after this batch. After an epoch's last batch, that is the start of the next epoch.
    pub cursor: Cursor,
    pub ends_epoch: bool,
}

/// How far the caller has come.
#[derive(Debug, Clone, Copy)]
pub struct Delivered {
    /// How many of the sampler's samples the caller has had.
    pub samples: u64,
    /// The latest epoch that the caller has begun.
    pub epoch: u64,
}

/// What decides how far ahead a sampler looks.
#[derive(Debug, Clone, Copy, Default)]
pub struct Lookahead {
    pub has_shuffle_buffer: bool,
    pub has_high_latency: bool,
    pub is_for_gpu: bool,
}

/// Gives the samples of each batch in turn.
pub struct Sampler {
    order: Arc<Order>,
    lookahead: Lookahead,
    /// The position of the next batch.
    cursor: Cursor,
    walk: Walk,
    /// The walk of the next epoch, once it has been looked at.
    next_walk: Option<Walk>,
    time: u64,
    /// The times at which the current window began and will end.
    window: Range<u64>,
    /// The time up to which [`Self::visit_next_window`] has visited the samples.
    visited_until: u64,
}

/// The cursor that is so many batches after `cursor`, in the same epoch. A short batch counts as a full one.
pub fn cursor_after(order: &Order, cursor: &Cursor, batches: u64) -> Cursor {
    Cursor { taken: cursor.taken.saturating_add(order.batching.size.saturating_mul(batches)), ..cursor.clone() }
}

impl Sampler {
    pub fn new(order: Arc<Order>, cursor: Cursor, lookahead: Lookahead) -> Self {
        let walk = Walk::new(order.clone(), &cursor);
        Self { order, lookahead, cursor, walk, next_walk: None, time: 0, window: 0..0, visited_until: 0 }
    }

    /// How many samples have been handed out.
    pub fn time(&self) -> u64 {
        self.time
    }

    /// The next batch, unless it lies too far into an epoch that the caller has not begun.
    pub fn next(&mut self, delivered: Delivered) -> Option<BatchSpec> {
        let places = self.next_places(delivered)?;
        let start = self.time;
        self.time += places.end - places.start;
        let mut needed_until = Vec::new();
        if self.lookahead.has_shuffle_buffer {
            needed_until.reserve((places.end - places.start) as usize);
            for (place, time) in places.clone().zip(start..) {
                if time >= self.window.end {
                    self.window = time..time + self.walk.window_end(place).unwrap_or(places.end) - place;
                }
                needed_until.push(self.window.end.max(self.time));
            }
        }
        self.cursor = cursor_after(&self.order, &self.cursor, 1);
        let ends_epoch = self.walk.batch(self.cursor.taken).is_none();
        let cursor = if ends_epoch { self.cursor.next_epoch() } else { self.cursor.clone() };
        Some(BatchSpec { samples: self.walk.samples(places), start, needed_until, cursor, ends_epoch })
    }

    /// The places of the next batch, which may be the first of the next epoch.
    fn next_places(&mut self, delivered: Delivered) -> Option<Range<u64>> {
        if self.walk.batch(self.cursor.taken).is_none() && !self.is_an_epoch_ahead(delivered) {
            // Where each epoch has a table of its own, the next one gets a new sampler.
            if self.order.samples.only_epoch.is_some() {
                return None;
            }
            self.cursor = self.cursor.next_epoch();
            self.walk = self.next_walk.take().unwrap_or_else(|| Walk::new(self.order.clone(), &self.cursor));
        }
        let places = self.walk.batch(self.cursor.taken)?;
        if self.is_an_epoch_ahead(delivered) && places.start > 0 {
            let first_window = if self.lookahead.has_shuffle_buffer { self.walk.window_end(0) } else { None };
            let at_first = first_window.unwrap_or(u64::MAX).min(self.walk.len() / NEXT_EPOCH_SHARE);
            let share = if self.lookahead.has_high_latency { NEXT_REMOTE_EPOCH_SHARE } else { NEXT_EPOCH_SHARE };
            let earned = delivered.samples.saturating_sub(self.walk.len()) / share;
            return (places.end <= at_first.max(earned)).then_some(places);
        }
        Some(places)
    }

    /// Whether the sampler is in an epoch that the caller has not begun.
    fn is_an_epoch_ahead(&self, delivered: Delivered) -> bool {
        self.cursor.epoch == delivered.epoch.wrapping_add(1)
    }

    /// Visits more samples of the next window, at the pace at which the current one is used, each with the time at
    /// which that window ends. If `visit` returns false, the next call begins with the same sample.
    pub fn visit_next_window(&mut self, delivered: Delivered, mut visit: impl FnMut(&Sample, u64) -> bool) {
        if !self.lookahead.has_shuffle_buffer || self.is_an_epoch_ahead(delivered) {
            return;
        }
        let start = self.window.end;
        let mut first_place = self.cursor.taken.saturating_add(start.saturating_sub(self.time));
        let mut walk = &mut self.walk;
        if first_place >= walk.len() && self.order.samples.only_epoch.is_none() {
            walk = self.next_walk.get_or_insert_with(|| Walk::new(self.order.clone(), &self.cursor.next_epoch()));
            first_place = 0;
        }
        let Some(end_place) = (first_place < walk.len()).then(|| walk.window_end(first_place)).flatten() else {
            return;
        };
        let len = end_place - first_place;
        let part = if self.lookahead.is_for_gpu { len.div_ceil(GPU_LOOKAHEAD_PARTS).max(1) } else { 1 };
        let paced = (self.time - self.window.start).saturating_mul(LOOKAHEAD_PACE).min(len);
        self.visited_until = self.visited_until.max(start);
        while self.visited_until < start + paced.next_multiple_of(part).min(len)
            && visit(&walk.unmixed(first_place + self.visited_until - start), start + len)
        {
            self.visited_until += 1;
        }
    }
}

#[cfg(test)]
mod tests;
