//! What the program that started this process says of its ranks.

use std::{env, fs, net::IpAddr};

/// The variables for the rank and for the number of ranks, of torchrun and Ray Train, Open MPI, MPICH and Slurm. An
/// inner launcher comes before one that may have started it.
const RANKS: [(&str, &str); 5] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
];

/// The same for the ranks on this machine.
const LOCAL_RANKS: [(&str, &str); 5] = [
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
    ("SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
];

/// Wrappers around one rank, such as a shell script or `uv run`, that are looked past.
const WRAPPERS: usize = 16;

/// An environment.
struct Variables<F>(F);

fn own() -> Variables<impl Fn(&str) -> Option<String>> {
    Variables(|name: &str| env::var(name).ok())
}

/// The rank and the number of ranks, if a launcher has set them.
pub fn ranks() -> Option<(u64, u64)> {
    own().ranks()
}

/// How many ranks of one job run on this machine. `world_size` is the framework's, where it has told.
pub fn local_ranks(world_size: Option<u64>) -> usize {
    own().local_ranks(world_size) as usize
}

/// The process that started the ranks: the nearest ancestor that does not itself have this rank.
pub fn process() -> libc::pid_t {
    let rank = own().local().and_then(|(name, _)| Some(format!("{name}={}", env::var(name).ok()?)));
    let parent_of_wrapper = |process: &libc::pid_t| {
        let (rank, variables) = (rank.as_ref()?, fs::read(format!("/proc/{process}/environ")).ok()?);
        variables.split(|&byte| byte == 0).find(|pair| *pair == rank.as_bytes())?;
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok()).filter(|&parent| parent > 0)
    };
    let parent = std::os::unix::process::parent_id() as libc::pid_t;
    std::iter::successors(Some(parent), parent_of_wrapper).take(WRAPPERS).last().unwrap_or(parent)
}

impl<F: Fn(&str) -> Option<String>> Variables<F> {
    /// The number that a variable begins with. Slurm writes `8(x2)`.
    fn number(&self, name: &str) -> Option<u64> {
        // A batch script is told the size of its allocation, but runs once.
        let is_script = || self.0("ENVIRONMENT").as_deref() == Some("BATCH") && self.0("SLURM_STEP_ID").is_none();
        let value = self.0(name).filter(|_| !(name.starts_with("SLURM") && is_script()))?;
        value.trim().split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    }

    fn ranks(&self) -> Option<(u64, u64)> {
        RANKS.into_iter().find_map(|(rank, world_size)| self.number(rank).zip(self.number(world_size)))
    }

    /// The name of the local rank's variable, and the number of local ranks.
    fn local(&self) -> Option<(&'static str, u64)> {
        LOCAL_RANKS.into_iter().find_map(|(rank, count)| Some((rank, self.number(count)?)))
    }

    fn local_ranks(&self, world_size: Option<u64>) -> u64 {
        // Lightning's own launcher and `torch.multiprocessing` give no count, but ranks that meet on loopback are here.
        let is_loopback = |host: String| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let all = world_size.or(self.number("WORLD_SIZE"));
        let here = || all.filter(|_| self.0("MASTER_ADDR").is_some_and(is_loopback));
        // A batch script may start the ranks of its allocation itself.
        let allotted = || Some(all?.min(self.0("SLURM_NTASKS_PER_NODE")?.parse().ok()?));
        self.local().map(|(_, count)| count).or_else(here).or_else(allotted).unwrap_or(1).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::Variables;

    fn with(pairs: &str) -> Variables<impl Fn(&str) -> Option<String>> {
        Variables(|name: &str| {
            pairs.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
        })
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
