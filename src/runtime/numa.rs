//! Keeps the pool's threads on the NUMA node of the GPU that they feed. The memory that they touch first is then on
//! that node too, and no upload crosses between sockets.

use std::{
    collections::BTreeSet,
    fs,
    path::Path,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::{PerProcess, lock, machine};

type Cores = BTreeSet<usize>;

/// The cores that are near any GPU in use, and the cores that the threads should run on.
static PLACEMENT: PerProcess<Mutex<(Cores, Cores)>> = PerProcess::new();

/// This counts the changes of `PLACEMENT`, so that a thread can notice one without the lock.
static CHANGES: AtomicU64 = AtomicU64::new(0);

/// Asks the threads to stay near the device at this PCI address, as well as near those named before.
pub fn keep_near(pci_address: &str) {
    let Some((local, allowed)) =
        cores_beside(&Path::new("/sys/bus/pci/devices").join(pci_address)).zip(machine::affinity_of_process())
    else {
        return;
    };
    let (near, chosen) = &mut *lock(PLACEMENT.get());
    near.extend(local);
    *chosen = choose(near, allowed, machine::core_share());
    CHANGES.fetch_add(1, Relaxed);
}

/// Moves this thread to the chosen cores if they have changed. `seen` is the count of changes that the thread has
/// followed.
#[inline]
pub(super) fn follow(seen: &mut u64) {
    if std::mem::replace(seen, CHANGES.load(Relaxed)) != *seen {
        machine::keep_thread_on(&lock(PLACEMENT.get()).1);
    }
}

/// The cores of a device's node, if the system knows it.
fn cores_beside(device: &Path) -> Option<Cores> {
    let read = |name| fs::read_to_string(device.join(name)).ok();
    // The node is -1 where it is not known.
    read("numa_node")?.trim().parse::<u32>().ok()?;
    let mut cores = Cores::new();
    for part in read("local_cpulist")?.trim().split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        cores.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cores)
}

/// The allowed cores that are near. If those are too few for the threads it is all the allowed ones, since a far core
/// is better than none.
fn choose(near: &Cores, allowed: Cores, threads: usize) -> Cores {
    Some(near & &allowed).filter(|cores| cores.len() >= threads).unwrap_or(allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_devices_cores_are_read_only_where_its_node_is_known() {
        let device = tempfile::tempdir().unwrap();
        fs::write(device.path().join("local_cpulist"), "4-6,9\n").unwrap();
        for (node, expected) in [("1\n", Some(Cores::from([4, 5, 6, 9]))), ("-1\n", None)] {
            fs::write(device.path().join("numa_node"), node).unwrap();
            assert_eq!(cores_beside(device.path()), expected);
        }
    }

    #[test]
    fn threads_stay_near_only_if_enough_near_cores_are_allowed() {
        let cores = |range: std::ops::Range<usize>| range.collect::<Cores>();
        assert_eq!(choose(&cores(32..64), cores(0..64), 8), cores(32..64), "one of eight ranks");
        assert_eq!(choose(&cores(32..64), cores(0..64), 64), cores(0..64), "alone on two sockets");
        assert_eq!(choose(&cores(32..64), cores(0..8), 8), cores(0..8), "bound to the other socket");
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_thread_moves_alone() {
        let allowed = machine::affinity_of_process().unwrap();
        let one: Cores = allowed.iter().copied().take(1).collect();
        let cores = std::thread::spawn(move || {
            machine::keep_thread_on(&one);
            machine::cores()
        });
        assert_eq!((cores.join().unwrap(), machine::affinity_of_process()), (1, Some(allowed)));
    }
}
