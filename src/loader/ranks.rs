//! Which rank this process is, as its launcher tells.

use super::order::Ranks;
use crate::{
    error::{Result, bail},
    limits,
    runtime::launcher,
};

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
        match (rank, world_size, launcher::ranks()) {
            (Some(rank), Some(world_size), _) => Self::new(rank, world_size),
            (None, Some(1), _) | (None | Some(0), None, None) => Self::new(0, 1),
            (_, _, Some(found)) => Self::new(rank.unwrap_or(found.0), world_size.unwrap_or(found.1)),
            _ => bail!(InvalidArgument, "give both rank and world_size, since no launcher tells the other"),
        }
    }
}
