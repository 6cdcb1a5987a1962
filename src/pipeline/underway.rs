//! Limits how much of a request is started before its oldest tasks are waited for.

use std::collections::VecDeque;

/// The most objects under way at once. They fill the deepest I/O queue, and still take little memory.
const OBJECTS: usize = 512;

/// The most placements under way at once. They hide the latency of storage even with small chunks.
const PLACEMENTS: usize = 32_768;

/// The placements that keep one thread busy when no read has to wait.
const THREAD_PLACEMENTS: usize = 4096;

/// The limit on the placements that a request has under way with this many threads.
pub fn most_placements(threads: usize, reads_wait: bool) -> usize {
    if reads_wait { PLACEMENTS } else { PLACEMENTS.min(threads.saturating_mul(THREAD_PLACEMENTS)) }
}

/// The objects and placements of each task that is not known to have ended, oldest first, and their sums.
#[derive(Default)]
pub struct TaskWindow {
    tasks: VecDeque<(usize, usize)>,
    objects: usize,
    placements: usize,
}

impl TaskWindow {
    /// Counts a new task, and returns how many of the newest tasks may still be running when the next one starts. At a
    /// limit it frees a quarter of the room, so that one wait serves many tasks.
    pub fn add(&mut self, objects: usize, placements: usize, most_placements: usize) -> usize {
        (self.objects, self.placements) = (self.objects + objects, self.placements + placements);
        let is_full = self.objects >= OBJECTS || self.placements >= most_placements;
        while is_full
            && (self.objects > OBJECTS * 3 / 4 || self.placements > most_placements * 3 / 4)
            && let Some((objects, placements)) = self.tasks.pop_front()
        {
            (self.objects, self.placements) = (self.objects - objects, self.placements - placements);
        }
        self.tasks.push_back((objects, placements));
        self.tasks.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The fewest and the most tasks that are left, in a long run of equal ones.
    fn left(objects: usize, placements: usize, most: usize) -> (usize, usize) {
        let mut underway = TaskWindow::default();
        let counts: Vec<usize> = (0..2000).map(|_| underway.add(objects, placements, most)).skip(1000).collect();
        (*counts.iter().min().unwrap(), *counts.iter().max().unwrap())
    }

    #[test]
    fn objects_and_placements_each_have_a_limit() {
        assert_eq!(left(1, 1, PLACEMENTS), (384, 511));
        assert_eq!(left(16, 16, PLACEMENTS), (24, 31));
        assert_eq!(left(1, 1000, most_placements(2, true)), (24, 32));
        assert_eq!(left(1, 1000, most_placements(2, false)), (6, 8));
        assert_eq!(left(1, 1000, most_placements(64, false)), (24, 32));
    }

    #[test]
    fn a_task_beyond_the_limit_still_overlaps_with_the_next() {
        assert_eq!(left(1, 16_384, THREAD_PLACEMENTS), (1, 1));
    }

    #[test]
    fn a_large_task_holds_no_small_one_back() {
        let mut underway = TaskWindow::default();
        underway.add(1, 16_384, PLACEMENTS);
        assert_eq!((0..500).map(|_| underway.add(1, 1, PLACEMENTS)).last(), Some(501));
    }
}
