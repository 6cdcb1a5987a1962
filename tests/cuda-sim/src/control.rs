//! The interface for Rust tests, which runs a test under the simulator and wraps the `cudaSim*` functions.

use std::ffi::{CStr, CString, c_char, c_void};
use std::process::Command;

/// The path of the `run` script.
pub const RUN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/run");

/// This variable tells a test's second process which of the test's closures to call.
const CASE: &str = "CUDA_SIM_CASE";
const FINISHED: &str = "cuda-sim: the case ran to its end";
const VIOLATION_STATUS: i32 = 86;

thread_local! {
    static CASES_SEEN: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// Runs the current test again, alone in a process under the simulator with `env` set, and calls `body` there.
/// A test may do this several times, and gets a process for each.
pub fn simulate(env: &[(&str, &str)], body: impl FnOnce()) {
    if let Some((status, output)) = in_own_process(env, body) {
        assert!(status == Some(0) && output.contains(FINISHED), "failed under the simulator with {env:?}:\n{output}");
    }
}

/// Like [`simulate`], but passes only if `body` ends in a violation whose message contains `text`.
pub fn expect_violation(env: &[(&str, &str)], text: &str, body: impl FnOnce()) {
    if let Some((status, output)) = in_own_process(env, body) {
        let found = output.lines().any(|line| line.contains("cuda-sim: violation:") && line.contains(text));
        assert!(status == Some(VIOLATION_STATUS) && found, "expected a violation with {text:?}, but got:\n{output}");
    }
}

/// Returns the second process's status and output in the first process, and nothing in the second.
fn in_own_process(env: &[(&str, &str)], body: impl FnOnce()) -> Option<(Option<i32>, String)> {
    let case = CASES_SEEN.replace(CASES_SEEN.get() + 1).to_string();
    if let Ok(wanted) = std::env::var(CASE) {
        if wanted == case {
            body();
            println!("{FINISHED}");
        }
        return None;
    }
    let thread = std::thread::current();
    let output = Command::new(RUN)
        .arg(std::env::current_exe().expect("the test has a path"))
        .args(["--exact", thread.name().expect("called on the test's own thread"), "--nocapture", "--include-ignored"])
        .env(CASE, case)
        .envs(env.iter().copied())
        .output()
        .expect("the run script starts");
    Some((output.status.code(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()))
}

/// Whether this process runs under the simulator.
pub fn active() -> bool {
    std::env::var_os("CUDA_SIM_DIR").is_some()
}

/// Calls a function of the loaded stand-in. This crate's own copy of the simulator has other state.
macro_rules! call {
    ($name:literal($($argument:expr => $type:ty),*) $(-> $result:ty)?) => {
        // SAFETY: the signature is the one in `api/control.rs`.
        unsafe {
            std::mem::transmute::<*mut c_void, extern "C" fn($($type),*) $(-> $result)?>(find($name))($($argument),*)
        }
    };
}

fn find(name: &CStr) -> *mut c_void {
    assert!(active(), "this process does not run under the simulator");
    // SAFETY: both strings end in a zero.
    let function = unsafe { libc::dlsym(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW), name.as_ptr()) };
    assert!(!function.is_null(), "libcuda.so.1 has no {name:?}");
    function
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("a name has no zero byte")
}

/// Changes a setting.
pub fn set(setting: &str, value: i64) {
    call!(c"cudaSimSet"(c_string(setting).as_ptr() => *const c_char, value => i64));
}

/// Reads a counter.
pub fn get(counter: &str) -> i64 {
    call!(c"cudaSimGet"(c_string(counter).as_ptr() => *const c_char) -> i64)
}

/// Lets `skip` calls of `what` pass, and then fails `times` of them with `code`. If `times` is -1, all later calls
/// fail.
pub fn fail(what: &str, code: i32, skip: i64, times: i64) {
    call!(c"cudaSimFail"(c_string(what).as_ptr() => *const c_char, code => i32, skip => i64, times => i64));
}

/// Queues work on a `CUstream` that does not end before [`resume`].
pub fn stall(stream: usize) {
    call!(c"cudaSimStall"(stream => usize));
}

/// Lets stalled streams go on.
pub fn resume() {
    call!(c"cudaSimResume"());
}

/// Clears faults, sticky errors and all counters but `live_*`.
pub fn reset() {
    call!(c"cudaSimReset"());
}

/// Returns all the counters as a JSON object.
pub fn report() -> String {
    let mut text = vec![0; 1 << 16];
    let length = call!(c"cudaSimReport"(text.as_mut_ptr() => *mut u8, text.len() => usize) -> usize);
    String::from_utf8_lossy(&text[..length]).into_owned()
}
