//! Finds out how many cores, how much memory and how many files this process may use.

use std::{
    collections::BTreeSet,
    fs,
    num::NonZero,
    path::{Path, PathBuf},
    thread,
};

use super::launcher;

/// The cores that affinity and the cgroup quota allow.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

/// This rank's share of the cores.
pub fn core_share() -> usize {
    core_share_among(launcher::local_ranks(None))
}

/// A rank's share of the cores if `ranks` ranks run on this machine.
pub fn core_share_among(ranks: usize) -> usize {
    match ranks {
        1 => cores(),
        _ => share(cores(), affinity(0).zip(affinity(launcher::process())), ranks),
    }
}

/// Divides the cores among the ranks that share them. A rank whose affinity is narrower than its launcher's has been
/// given cores of its own, or shares them with only a few ranks.
fn share(cores: usize, own_and_launchers: Option<(usize, usize)>, ranks: usize) -> usize {
    let sharing = own_and_launchers.map_or(ranks, |(own, launchers)| (ranks * own / launchers.max(own)).max(1));
    (cores / sharing).max(1)
}

/// How many cores a process may run on. The id 0 means this process.
fn affinity(process: libc::pid_t) -> Option<usize> {
    allowed_cores(process).map(|cores| cores.len())
}

/// The cores that this process may run on, even if the calling thread is confined to fewer.
pub fn affinity_of_process() -> Option<BTreeSet<usize>> {
    allowed_cores(std::process::id() as libc::pid_t)
}

#[cfg(target_os = "linux")]
fn allowed_cores(process: libc::pid_t) -> Option<BTreeSet<usize>> {
    // SAFETY: zeros are a valid empty set, the call writes no more than its size, and each core is within it.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        let is_known = libc::sched_getaffinity(process, size_of_val(&set), &mut set) == 0;
        is_known.then(|| (0..libc::CPU_SETSIZE as usize).filter(|&core| libc::CPU_ISSET(core, &set)).collect())
    }
}

/// Confines the calling thread to `cores`. If there are none, or the system refuses, nothing changes.
#[cfg(target_os = "linux")]
pub fn keep_thread_on(cores: &BTreeSet<usize>) {
    // SAFETY: zeros are a valid empty set, each allowed core is within it, and the call only reads it.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        cores.iter().for_each(|&core| libc::CPU_SET(core, &mut set));
        libc::sched_setaffinity(0, size_of_val(&set), &set);
    }
}

#[cfg(not(target_os = "linux"))]
fn allowed_cores(_: libc::pid_t) -> Option<BTreeSet<usize>> {
    None
}

#[cfg(not(target_os = "linux"))]
pub fn keep_thread_on(_: &BTreeSet<usize>) {}

/// The bytes of memory that the machine has, or the cgroup's limit if that is less.
pub fn memory() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    let (pages, page) = unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
    let limits = memory_limit_files(&fs::read_to_string("/proc/self/cgroup").unwrap_or_default());
    let limits = limits.into_iter().filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok());
    limits.fold(pages.max(1) as u64 * page.max(1) as u64, u64::min)
}

/// The files that may hold a memory limit for a process in these cgroups. A scheduler sets its limit on a group above
/// the process's own.
fn memory_limit_files(cgroups: &str) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for (controllers, group) in cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        let (mount, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => continue,
        };
        files.extend(Path::new(group).ancestors().map(|group| Path::new(mount).join(group).join(file)));
    }
    files
}

/// How many files the process may have open.
pub fn descriptor_limit() -> usize {
    let mut limit = libc::rlimit { rlim_cur: 1024, rlim_max: 1024 };
    // SAFETY: the call writes one `rlimit`, or nothing if it fails.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
    usize::try_from(limit.rlim_cur).unwrap_or(usize::MAX)
}

/// How many bytes the process may lock in memory, or `None` for any number.
pub fn locked_limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call writes one `rlimit`, or nothing if it fails.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_memory_limit_of_every_enclosing_cgroup_counts() {
        let expected = ["memory/memory.limit_in_bytes", "job/step/memory.max", "job/memory.max", "memory.max"];
        let expected = expected.map(|file| Path::new("/sys/fs/cgroup").join(file));
        assert_eq!(memory_limit_files("4:memory:/\n1:cpu:/other\n0::/job/step\n"), expected);
    }

    #[test]
    fn ranks_divide_only_the_cores_that_they_share() {
        assert_eq!(share(64, Some((64, 64)), 8), 8, "all ranks on all cores");
        assert_eq!(share(8, Some((8, 64)), 8), 8, "each rank bound to its own cores");
        assert_eq!(share(32, Some((32, 64)), 8), 8, "four ranks bound to each socket");
        assert_eq!(share(16, Some((64, 64)), 8), 2, "under a quota");
        assert_eq!(share(2, None, 8), 1, "more ranks than cores");
    }
}
