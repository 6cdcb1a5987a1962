//! The order in which diverged lanes run, so that they meet again where hardware would have them meet.
//!
//! Lanes at the lowest rank run first. Ranks follow the control flow, with each loop's blocks together, and not the
//! text: the compiler moves rare blocks to the end, and instructions would be counted twice after each.

use super::{Action, Instruction};

/// Marks the instructions that end basic blocks, and returns each instruction's rank.
pub fn rank(code: &mut [Instruction]) -> Vec<u32> {
    let mut is_start = vec![false; code.len() + 1];
    is_start[0] = true;
    for (position, instruction) in code.iter().enumerate() {
        if let Action::Branch(target) = instruction.action {
            is_start[target] = true;
        }
        is_start[position + 1] |= matches!(instruction.action, Action::Branch(_) | Action::Exit | Action::Trap);
    }
    let starts: Vec<_> = (0..=code.len()).filter(|&position| is_start[position]).collect();
    let count = starts.len() - 1;

    let mut graph = Graph { successors: vec![Vec::new(); count], predecessors: vec![Vec::new(); count] };
    for block in 0..count {
        let last = &mut code[starts[block + 1] - 1];
        last.ends_block = true;
        let mut link = |next: usize| {
            graph.successors[block].push(next);
            graph.predecessors[next].push(block);
        };
        if let Action::Branch(target) = last.action {
            link(starts.partition_point(|&start| start < target));
        }
        if last.guard.is_some() || !matches!(last.action, Action::Branch(_) | Action::Exit | Action::Trap) {
            link(block + 1);
        }
    }

    let mut order = Vec::new();
    let mut ranks = vec![0; code.len()];
    graph.arrange(&(0..count).collect::<Vec<_>>(), &mut order);
    for (rank, position) in (0..).zip(order.into_iter().flat_map(|block| starts[block]..starts[block + 1])) {
        ranks[position] = rank;
    }
    ranks
}

struct Graph {
    successors: Vec<Vec<usize>>,
    predecessors: Vec<Vec<usize>>,
}

impl Graph {
    /// Appends `blocks` in topological order of their strongly connected parts (Kosaraju). Within a loop the header
    /// comes first, and the rest is arranged in the same way.
    fn arrange(&self, blocks: &[usize], order: &mut Vec<usize>) {
        let mut unvisited = vec![false; self.successors.len()];
        blocks.iter().for_each(|&block| unvisited[block] = true);
        let mut unplaced = unvisited.clone();
        let finished: Vec<_> =
            blocks.iter().flat_map(|&root| postorder(&self.successors, root, &mut unvisited)).collect();
        for &header in finished.iter().rev() {
            let mut part = postorder(&self.predecessors, header, &mut unplaced);
            order.extend(part.pop());
            if !part.is_empty() {
                part.sort_unstable();
                self.arrange(&part, order);
            }
        }
    }
}

/// The open blocks that `root` reaches, each after those that it reaches. They are no longer open afterwards.
fn postorder(edges: &[Vec<usize>], root: usize, open: &mut [bool]) -> Vec<usize> {
    let mut finished = Vec::new();
    let mut path = Vec::new();
    if std::mem::take(&mut open[root]) {
        path.push(root);
    }
    while let Some(&block) = path.last() {
        match edges[block].iter().find(|&&next| std::mem::take(&mut open[next])) {
            Some(&next) => path.push(next),
            None => finished.extend(path.pop()),
        }
    }
    finished
}
