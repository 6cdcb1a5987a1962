//! Finds this process's rank and the number of ranks, from the launcher that started it.

mod family;

use std::{env, net::IpAddr};

use family::Process;

/// The variables for the rank and for the number of ranks, as torchrun and Ray Train, Open MPI, MPICH and Slurm set
/// them. An inner launcher comes before one that may have started it.
const RANKS: [(&str, &str); 5] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
];

/// The variables for the local rank and for the number of ranks on this machine, in the same order.
const LOCAL_RANKS: [(&str, &str); 5] = [
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
    ("SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
];

/// Slurm numbers the steps that have no tasks, such as a batch script or the shell of `salloc`, from here on.
const SPECIAL_STEPS: u64 = 0xffff_fff0;

/// The sources of facts about the launcher. Tests replace them.
struct LaunchFacts<F> {
    variable: F,
    /// This is [`family::is_slurm_task`] outside tests.
    is_slurm_task: fn() -> Option<bool>,
    /// This is [`family::ranks_started_together`] outside tests.
    ranks_started_together: fn() -> u64,
}

fn own() -> LaunchFacts<impl Fn(&str) -> Option<String>> {
    LaunchFacts {
        variable: |name: &str| env::var(name).ok(),
        is_slurm_task: family::is_slurm_task,
        ranks_started_together: family::ranks_started_together,
    }
}

/// The rank and the number of ranks, if a launcher has set them.
pub fn ranks() -> Option<(u64, u64)> {
    own().ranks()
}

/// How many ranks of one job run on this machine. `world_size` is the number of ranks that the training framework
/// reports, if it does.
pub fn local_ranks(world_size: Option<u64>) -> usize {
    own().local_ranks(world_size) as usize
}

/// The process that started the ranks. It is the nearest ancestor that does not have this rank itself.
pub fn process() -> libc::pid_t {
    let name = own().local().map(|(name, _)| name);
    let rank = name.and_then(|name| env::var(name).ok());
    let is_wrapper = |process: &Process| rank.is_some() && name.and_then(|name| process.variable(name)) == rank;
    let parent = Process(std::os::unix::process::parent_id() as libc::pid_t);
    let ancestors: Vec<Process> = parent.lineage().collect();
    ancestors.iter().find(|process| !is_wrapper(process)).or(ancestors.last()).unwrap_or(&parent).0
}

impl<F: Fn(&str) -> Option<String>> LaunchFacts<F> {
    fn text(&self, name: &str) -> Option<String> {
        (self.variable)(name)
    }

    /// The number that a variable begins with. Slurm writes `8(x2)`.
    fn number(&self, name: &str) -> Option<u64> {
        self.text(name)?.trim().split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    }

    /// A variable's number, unless it counts Slurm tasks that do not run this program.
    fn launched(&self, name: &str) -> Option<u64> {
        // Slurm sets the variables of PMI too. MPICH's launcher sets them along with its own.
        let is_slurms = name.starts_with("SLURM") || name.starts_with("PMI") && self.text("MPI_LOCALNRANKS").is_none();
        self.number(name).filter(|_| !(is_slurms && self.is_alone_in_allocation()))
    }

    /// Whether this process belongs to a batch script or a shell. Slurm tells those the size of the allocation, but
    /// runs them once.
    fn is_alone_in_allocation(&self) -> bool {
        let step = self.number("SLURM_STEP_ID").or_else(|| self.number("SLURM_STEPID"));
        if step.is_none() && self.text("ENVIRONMENT").as_deref() == Some("BATCH") {
            return true;
        }
        if self.text("SLURM_JOB_ID").is_none() || self.number("SLURM_PROCID") != Some(0) {
            return false;
        }
        match step {
            None | Some(SPECIAL_STEPS..) => true,
            // Steps and scripts that are started from a terminal inherit its variables, so the process's ancestors are
            // consulted first.
            Some(_) => !(self.is_slurm_task)().unwrap_or_else(|| self.text("SLURM_PTY_PORT").is_none()),
        }
    }

    fn ranks(&self) -> Option<(u64, u64)> {
        RANKS.into_iter().find_map(|(rank, world_size)| self.launched(rank).zip(self.launched(world_size)))
    }

    /// The name of the local rank's variable, and the number of local ranks.
    fn local(&self) -> Option<(&'static str, u64)> {
        LOCAL_RANKS.into_iter().find_map(|(rank, count)| Some((rank, self.launched(count)?)))
    }

    fn local_ranks(&self, world_size: Option<u64>) -> u64 {
        // Lightning's own launchers and `torch.multiprocessing` give no count. But ranks that meet on loopback are all
        // on this machine.
        let is_loopback = |host: String| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let all = world_size.or(self.number("WORLD_SIZE"));
        let here = || all.filter(|_| self.text("MASTER_ADDR").is_some_and(is_loopback));
        // A batch script may start the ranks of its allocation itself.
        let allotted = || Some(all?.min(self.number("SLURM_NTASKS_PER_NODE")?));
        let counted = || {
            let at_least = self.number("LOCAL_RANK")?.saturating_add(1);
            Some(all?.min(at_least.max((self.ranks_started_together)())))
        };
        match self.local() {
            // The only task that an outer launcher has on this node may have started the ranks.
            Some((rank, 1)) if rank != "LOCAL_RANK" => counted(),
            Some((_, count)) => Some(count),
            None => here().or_else(|| allotted().max(counted())),
        }
        .unwrap_or(1)
        .max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::LaunchFacts;

    /// A process with these variables, whose relatives tell nothing.
    fn with(pairs: &str) -> LaunchFacts<impl Fn(&str) -> Option<String>> {
        LaunchFacts {
            variable: |name: &str| {
                pairs.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
            },
            is_slurm_task: || None,
            ranks_started_together: || 1,
        }
    }

    #[test]
    fn the_innermost_launcher_gives_the_ranks() {
        assert_eq!(with("SLURM_PROCID=1 SLURM_NTASKS=2").ranks(), Some((1, 2)));
        assert_eq!(with("SLURM_PROCID=1 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=2").ranks(), Some((1, 2)));
        assert_eq!(with("SLURM_PROCID=1 SLURM_NTASKS=2 RANK=11 WORLD_SIZE=16").ranks(), Some((11, 16)));
        assert_eq!(with("WORLD_SIZE=16").ranks(), None);
        assert_eq!(with("SLURM_STEP_TASKS_PER_NODE=1(x2) LOCAL_WORLD_SIZE=8").local_ranks(None), 8);
    }

    #[test]
    fn a_batch_script_is_alone_however_large_its_allocation() {
        let script = "ENVIRONMENT=BATCH SLURM_PROCID=3 SLURM_NTASKS=8 SLURM_NTASKS_PER_NODE=4";
        assert_eq!((with(script).ranks(), with(script).local_ranks(None)), (None, 1));
        assert_eq!(with(script).local_ranks(Some(8)), 4);
        let step = format!("{script} SLURM_STEP_ID=0");
        assert_eq!((with(&step).ranks(), with(&step).local_ranks(None)), (Some((3, 8)), 4));
    }

    #[test]
    fn ranks_that_meet_on_loopback_are_all_on_this_machine() {
        assert_eq!(with("MASTER_ADDR=127.0.0.1 WORLD_SIZE=8").local_ranks(None), 8);
        assert_eq!(with("MASTER_ADDR=localhost").local_ranks(Some(4)), 4);
        assert_eq!(with("MASTER_ADDR=node7 WORLD_SIZE=64").local_ranks(Some(64)), 1);
    }
}
