//! This process's ancestors, siblings and children, as `/proc` shows them. They settle what a launcher's variables
//! leave open.

use std::{fs, iter};

use libc::pid_t;

/// The most ancestors that are looked at.
const GENERATIONS: usize = 32;

/// A process of this machine. Whatever the system does not show of it counts as absent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Process(pub pid_t);

impl Process {
    pub fn own() -> Self {
        Self(std::process::id() as pid_t)
    }

    /// This process, its parent, and so on.
    pub fn lineage(self) -> impl Iterator<Item = Self> {
        iter::successors(Some(self), |process| process.parent()).take(GENERATIONS)
    }

    pub fn parent(self) -> Option<Self> {
        let [parent, ..] = self.relations()?;
        (parent > 0).then_some(Self(parent))
    }

    /// The processes that its main thread has started.
    pub fn children(self) -> Vec<Self> {
        let listed = self.read(&format!("task/{}/children", self.0));
        listed.split_whitespace().filter_map(|child| child.parse().ok().map(Self)).collect()
    }

    /// The process's command line, with a space after each argument.
    pub fn command(self) -> String {
        self.read("cmdline").replace('\0', " ")
    }

    /// A variable of the environment that it was started with. Later changes do not show.
    pub fn variable(self, name: &str) -> Option<String> {
        self.read("environ").split('\0').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
    }

    /// Whether an interactive shell started it. Such a shell gives each command a process group on its terminal.
    pub fn is_shell_job(self) -> bool {
        self.relations().is_some_and(|[_, group, session, terminal]| terminal != 0 && group != session)
    }

    /// The numbers of its parent, process group, session and terminal.
    fn relations(self) -> Option<[pid_t; 4]> {
        let status = self.read("stat");
        // The numbers follow the state and the name, which is in brackets and may hold any character.
        let numbers = status.rsplit_once(')')?.1.split_whitespace().skip(1).take(4);
        numbers.map(|number| number.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    fn read(self, file: &str) -> String {
        String::from_utf8_lossy(&fs::read(format!("/proc/{}/{file}", self.0)).unwrap_or_default()).into_owned()
    }
}

/// Whether this process is part of a task that Slurm started in a job step, and not of a batch script or of a command
/// that was typed into a shell. It is `None` where Slurm is not among its ancestors, as in a container.
pub fn is_slurm_task() -> Option<bool> {
    let mut is_typed = false;
    Process::own().lineage().find_map(|process| {
        // The daemon of a step shows itself as `slurmstepd: [JOB.STEP]`, where the step may be `batch` or the like.
        let command = process.command();
        let step = command.strip_prefix("slurmstepd: [").and_then(|title| title.split_once('.'));
        let is_task = step.map(|(_, step)| !is_typed && step.starts_with(|c: char| c.is_ascii_digit()));
        is_typed |= process.is_shell_job();
        is_task
    })
}

/// How many ranks were started on this machine together with this one, by a launcher that sets only `LOCAL_RANK`.
pub fn ranks_started_together() -> u64 {
    let own = Process::own();
    let siblings = own.parent().map(Process::children).unwrap_or_default();
    let local_rank = |process: &Process| process.variable("LOCAL_RANK")?.parse::<u64>().ok();
    // Lightning's first rank runs the script again for each of the others, with its number.
    let numbered = if local_rank(&own).is_some_and(|rank| rank > 0) { siblings.clone() } else { own.children() };
    let highest = numbered.iter().filter_map(local_rank).max().filter(|&rank| rank > 0);
    highest.map(|rank| rank.saturating_add(1)).unwrap_or_else(|| {
        // Spawned or forked ranks number themselves later. Their commands differ only in the numbers of descriptors.
        let pattern = |process: Process| process.command().replace(|c: char| c.is_ascii_digit(), "");
        let own_pattern = pattern(own);
        siblings.into_iter().filter(|&sibling| pattern(sibling) == own_pattern).count() as u64
    })
}
