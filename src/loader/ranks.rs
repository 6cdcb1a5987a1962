//! Finds this process's rank, from the caller's arguments or from its launcher.

use super::order::Ranks;
use crate::{
    error::{Result, bail},
    limits,
    runtime::launcher,
};

impl Ranks {
    /// Checks a rank and a number of ranks.
    pub fn new(rank: u64, world_size: u64) -> Result<Self> {
        if !(1..=limits::WORLD_SIZE).contains(&world_size) {
            bail!(InvalidArgument, "world_size must be from 1 to {}, not {world_size}", limits::WORLD_SIZE);
        }
        if rank >= world_size {
            bail!(InvalidArgument, "rank must be less than world_size, but they are {rank} and {world_size}");
        }
        Ok(Self { rank, world_size })
    }

    /// The rank and world size that are given, or else the launcher's. A `world_size` of 1 needs no rank.
    pub fn find(rank: Option<u64>, world_size: Option<u64>) -> Result<Self> {
        match (rank, world_size, launcher::ranks()) {
            (Some(rank), Some(world_size), _) => Self::new(rank, world_size),
            (None, Some(1), _) | (None | Some(0), None, None) => Self::new(0, 1),
            (_, _, Some(found)) if (rank.unwrap_or(found.0), world_size.unwrap_or(found.1)) == found => {
                Self::new(found.0, found.1)
            }
            (_, _, Some((rank, world_size))) => bail!(
                InvalidArgument,
                "give both rank and world_size or neither, since the launcher says that this is rank {rank} of \
                 {world_size}"
            ),
            _ => bail!(InvalidArgument, "give both rank and world_size, since no launcher tells the other"),
        }
    }
}
