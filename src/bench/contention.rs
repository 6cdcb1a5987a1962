//! Measures how much of the cores other processes take during a run.

use std::{collections::BTreeSet, fs, time::Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::runtime::machine;

/// The processor time that has been spent up to one moment.
pub struct CpuTimes {
    at: Instant,
    /// How many cores this process may run on, whatever its quota.
    cores: usize,
    /// The seconds that all processes, and the host of a virtual machine, have taken of those cores.
    all_seconds: f64,
    own_seconds: f64,
}

/// The unit of `/proc/stat`.
const TICK_SECONDS: f64 = 0.01;

impl CpuTimes {
    /// Reads the times, or returns `None` where the system does not offer them.
    pub fn now() -> Option<Self> {
        let cores = machine::affinity_of_process()?;
        let ticks = busy_ticks(&fs::read_to_string("/proc/stat").ok()?, &cores);
        let all_seconds = ticks as f64 * TICK_SECONDS;
        Some(Self { at: Instant::now(), cores: cores.len(), all_seconds, own_seconds: cpu_seconds() })
    }

    /// Returns the mean number of this process's cores that other processes took. Under a CPU quota, they are taken to
    /// fill the cores beyond the quota first.
    pub fn cores_taken_since(&self, earlier: &Self) -> f64 {
        let others = (self.all_seconds - earlier.all_seconds) - (self.own_seconds - earlier.own_seconds);
        // Each core's count may be a tick ahead, which matters in a very short run.
        let certain = others - self.cores as f64 * TICK_SECONDS;
        let spare = self.cores.saturating_sub(machine::cores());
        (certain / (self.at - earlier.at).as_secs_f64() - spare as f64).clamp(0.0, machine::cores() as f64)
    }
}

/// Adds up the ticks of user, nice, system and stolen time on these cores. Interrupts are left out, since our own reads
/// cause them.
fn busy_ticks(statistics: &str, cores: &BTreeSet<usize>) -> u64 {
    const COLUMNS: [usize; 4] = [0, 1, 2, 7];
    let of_line = |line: &str| {
        let (core, counts) = line.strip_prefix("cpu")?.split_once(' ')?;
        let counts: Vec<u64> = counts.split_whitespace().map_while(|count| count.parse().ok()).collect();
        cores
            .contains(&core.parse().ok()?)
            .then(|| COLUMNS.iter().filter_map(|&column| counts.get(column)).sum::<u64>())
    };
    statistics.lines().filter_map(of_line).sum()
}

/// Returns the processor time of all threads of this process, including the kernel's I/O workers.
pub fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_the_allowed_cores_count_and_only_while_they_work() {
        let statistics = "cpu  9 9 9 9 9 9 9 9\ncpu0 9 9 9 9 9 9 9 9\ncpu1 1 20 300 9 9 9 9 4000 9\nintr 9 9\n";
        assert_eq!(busy_ticks(statistics, &BTreeSet::from([1])), 4321);
    }

    #[test]
    fn neither_our_own_time_nor_that_of_spare_cores_is_contention() {
        let start = Instant::now();
        let taken = |cores, all_seconds, own_seconds| {
            let earlier = CpuTimes { at: start, cores, all_seconds: 0.0, own_seconds: 0.0 };
            let later = CpuTimes { at: start + Duration::from_secs(100), cores, all_seconds, own_seconds };
            later.cores_taken_since(&earlier)
        };
        assert!((taken(1, 100.0, 25.0) - 0.75).abs() < 0.01);
        assert_eq!(taken(1, 100.0, 100.0), 0.0);
        assert_eq!(taken(machine::cores() + 4, 400.0, 100.0), 0.0);
    }
}
