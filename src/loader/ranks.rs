//! Which rank this process is, as its launcher tells.

use super::order::Ranks;
use crate::{
    error::{Result, bail},
    limits,
};

/// The variables for the rank and for the number of ranks, of torchrun and Ray Train, Open MPI, MPICH and Slurm. An
/// inner launcher comes before one that may have started it.
const VARIABLES: [(&str, &str); 5] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
];

impl Ranks {
    pub fn new(rank: u64, world_size: u64) -> Result<Self> {
        if !(1..=limits::WORLD_SIZE).contains(&world_size) {
            bail!(InvalidArgument, "world_size must be from 1 to {}, not {world_size}", limits::WORLD_SIZE);
        }
        if rank >= world_size {
            bail!(InvalidArgument, "rank must be less than world_size, but they are {rank} and {world_size}");
        }
        Ok(Self { rank, world_size })
    }

    /// What is given, and for the rest what the environment says.
    pub fn find(rank: Option<u64>, world_size: Option<u64>) -> Result<Self> {
        match (rank, world_size, launched(|name| std::env::var(name).ok())) {
            (Some(rank), Some(world_size), _) => Self::new(rank, world_size),
            (None, Some(1), _) | (None | Some(0), None, None) => Self::new(0, 1),
            (_, _, Some(found)) => Self::new(rank.unwrap_or(found.0), world_size.unwrap_or(found.1)),
            _ => bail!(InvalidArgument, "give both rank and world_size, since no launcher tells the other"),
        }
    }
}

/// The rank and the number of ranks, if a launcher has set them.
fn launched(variable: impl Fn(&str) -> Option<String>) -> Option<(u64, u64)> {
    let number = |name| variable(name)?.trim().parse::<u64>().ok();
    // A batch script is told the size of its allocation, but runs once.
    let is_script = variable("ENVIRONMENT").as_deref() == Some("BATCH") && variable("SLURM_STEP_ID").is_none();
    let mut known = VARIABLES.into_iter().filter(|(rank, _)| !(is_script && rank.starts_with("SLURM")));
    known.find_map(|(rank, world_size)| number(rank).zip(number(world_size)))
}

#[cfg(test)]
mod tests {
    use super::launched;

    fn with(variables: &str) -> Option<(u64, u64)> {
        launched(|name| variables.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into())))
    }

    #[test]
    fn the_innermost_launcher_gives_the_ranks() {
        assert_eq!(with("SLURM_PROCID=1 SLURM_NTASKS=2"), Some((1, 2)));
        assert_eq!(with("SLURM_PROCID=1 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=2"), Some((1, 2)));
        assert_eq!(with("SLURM_PROCID=1 SLURM_NTASKS=2 RANK=11 WORLD_SIZE=16"), Some((11, 16)));
        assert_eq!(with("WORLD_SIZE=16"), None);
    }

    #[test]
    fn a_batch_script_is_alone_however_large_its_allocation() {
        assert_eq!(with("ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_NTASKS=8"), None);
        assert_eq!(with("ENVIRONMENT=BATCH SLURM_PROCID=3 SLURM_NTASKS=8 SLURM_STEP_ID=0"), Some((3, 8)));
    }
}
