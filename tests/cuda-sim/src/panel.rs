//! The settings, injected faults and counters, which a test changes and reads.

use std::collections::BTreeMap;

/// The stand-in's version of cuFile, 999.0, which no real library has. So the stand-in is opened even on machines where
/// a real one cannot be.
pub const OWN_CUFILE_VERSION: i64 = 999_000;

const SETTINGS: [(&str, i64); 19] = [
    ("devices", 2),
    ("memory", 8 << 30),
    ("pinned_memory", 8 << 30),
    ("driver_version", 12090),
    ("compute_capability", 90),
    ("multiprocessors", 4),
    ("polls", 1),
    ("step_limit", 200_000_000),
    ("count_cycles", 0),
    ("allocation_delay", 0),
    ("hang", 0),
    ("foreign_stream", 0),
    ("capture", 0),
    ("gds", 1),
    ("udev", 1),
    ("cufile_version", OWN_CUFILE_VERSION),
    ("nvcomp5_version", 5300),
    ("nvcomp_corrupt", 0),
    ("nvcomp_largest", i64::MAX),
];

/// Counters that also exist for each kernel, as `counter.kernel`.
pub const KERNEL_COUNTERS: [&str; 5] = ["launches", "warp_instructions", "sectors", "sectors_read", "sectors_written"];

/// Further counters for each kernel. They exist only once a kernel has run with `count_cycles` on, so that no check
/// passes on a zero that was never counted.
pub const CYCLE_COUNTERS: [&str; 4] = ["chain_cycles", "block_cycles", "active_lanes", "bank_conflicts"];

const COUNTERS: &str = "device_allocations pinned_allocations host_synchronizations context_synchronizations \
    bytes_to_device bytes_to_host pageable_copies nvcomp_calls nvcomp_streams \
    cufile_direct_bytes cufile_bounced_bytes cufile_compat_bytes \
    live_device_allocations live_device_bytes live_pinned_allocations live_pinned_bytes live_streams live_events \
    live_modules live_contexts live_cufile_handles live_cufile_buffers peak_device_bytes peak_pinned_bytes faults";

struct Fault {
    what: String,
    code: i32,
    skip: i64,
    times: i64,
}

pub struct Panel {
    settings: BTreeMap<&'static str, i64>,
    faults: Vec<Fault>,
    counters: BTreeMap<String, i64>,
}

impl Panel {
    pub fn from_environment() -> Self {
        let counters = COUNTERS.split(' ').chain(KERNEL_COUNTERS).map(|name| (name.to_owned(), 0)).collect();
        let mut panel = Self { settings: SETTINGS.into(), faults: Vec::new(), counters };
        let number = |text: &str| text.parse::<i64>().unwrap_or_else(|_| violation!("{text:?} is not a number"));
        let settings = std::env::var("CUDA_SIM").unwrap_or_default();
        for setting in settings.split_terminator(',') {
            let (name, value) = setting.split_once('=').unwrap_or((setting, "1"));
            panel.set(name, number(value));
        }
        let faults = std::env::var("CUDA_SIM_FAIL").unwrap_or_default();
        for fault in faults.split_terminator(',') {
            let Some((what, numbers)) = fault.split_once(':') else { violation!("the fault {fault:?} has no code") };
            let mut numbers = numbers.split(':').map(number);
            let mut next = |default| numbers.next().unwrap_or(default);
            panel.inject(what, next(0) as i32, next(0), next(-1));
        }
        panel
    }

    pub fn setting(&self, name: &str) -> i64 {
        self.settings[name]
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.setting(name) != 0
    }

    pub fn set(&mut self, name: &str, value: i64) {
        *self.settings.get_mut(name).unwrap_or_else(|| violation!("there is no setting {name:?}")) = value;
    }

    pub fn inject(&mut self, what: &str, code: i32, skip: i64, times: i64) {
        let known = ["*", "kernel", "nvcomp_stream"].contains(&what) || what.starts_with("kernel.");
        require!(known || is_function(what), "there is no fault {what:?}");
        self.faults.push(Fault { what: what.to_owned(), code, skip, times });
    }

    /// Counts one occurrence of `what`, and returns an error code if a fault is injected into it.
    pub fn fault(&mut self, what: &str) -> Option<i32> {
        let fault = self.faults.iter_mut().find(|fault| fault.what == what && fault.times != 0)?;
        if fault.skip > 0 {
            fault.skip -= 1;
            return None;
        }
        fault.times -= 1;
        let code = fault.code;
        self.add("faults", 1);
        Some(code)
    }

    pub fn add(&mut self, counter: &str, amount: i64) {
        match self.counters.get_mut(counter) {
            Some(value) => *value += amount,
            None => drop(self.counters.insert(counter.to_owned(), amount)),
        }
    }

    pub fn counter(&self, name: &str) -> i64 {
        let uncalled = || name.strip_prefix("calls.").is_some_and(is_function).then_some(0);
        self.counters.get(name).copied().or_else(uncalled).unwrap_or_else(|| violation!("there is no counter {name:?}"))
    }

    /// Counts an allocation of `"device"` or `"pinned"` memory, or its release if `bytes` is negative.
    pub fn count_memory(&mut self, kind: &str, bytes: i64) {
        self.add(&format!("{kind}_allocations"), i64::from(bytes > 0));
        self.add(&format!("live_{kind}_allocations"), bytes.signum());
        self.add(&format!("live_{kind}_bytes"), bytes);
        self.raise_peak(kind);
    }

    fn raise_peak(&mut self, kind: &str) {
        let peak = format!("peak_{kind}_bytes");
        self.add(&peak, (self.counter(&format!("live_{kind}_bytes")) - self.counter(&peak)).max(0));
    }

    pub fn reset(&mut self) {
        self.faults.clear();
        self.counters.iter_mut().filter(|(name, _)| !name.starts_with("live_")).for_each(|(_, value)| *value = 0);
        self.raise_peak("device");
        self.raise_peak("pinned");
    }

    pub fn report(&self) -> String {
        let entries: Vec<_> = self.counters.iter().map(|(name, value)| format!("{name:?}: {value}")).collect();
        format!("{{{}}}", entries.join(", "))
    }
}

/// Whether one of the stand-ins has a function of this name.
fn is_function(name: &str) -> bool {
    ["cuda", "cufile", "nvcomp5", "nvcomp6"].iter().any(|library| {
        let symbol = format!("{library}_{name}\0");
        // SAFETY: the string ends in a zero. The default scope includes the calling library.
        !unsafe { libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr().cast()) }.is_null()
    })
}
