//! The `cudaSim*` functions, by which a test steers the simulator.

use std::ffi::c_char;

use super::Pointer;
use crate::driver::lock;

#[unsafe(export_name = "cuda_cudaSimSet")]
extern "C" fn set(setting: Pointer<c_char>, value: i64) {
    lock("cudaSimSet").machine.panel.set(&setting.text(), value);
}

#[unsafe(export_name = "cuda_cudaSimGet")]
extern "C" fn get(counter: Pointer<c_char>) -> i64 {
    lock("cudaSimGet").machine.panel.counter(&counter.text())
}

#[unsafe(export_name = "cuda_cudaSimFail")]
extern "C" fn fail(what: Pointer<c_char>, code: i32, skip: i64, times: i64) {
    lock("cudaSimFail").machine.panel.inject(&what.text(), code, skip, times);
}

#[unsafe(export_name = "cuda_cudaSimStall")]
extern "C" fn stall(stream: usize) {
    let mut driver = lock("cudaSimStall");
    let (key, _) = driver.stream(stream);
    driver.enqueue(key, "a stall", Vec::new(), None);
}

#[unsafe(export_name = "cuda_cudaSimResume")]
extern "C" fn resume() {
    lock("cudaSimResume").queue.resume();
}

#[unsafe(export_name = "cuda_cudaSimReset")]
extern "C" fn reset() {
    let machine = &mut lock("cudaSimReset").machine;
    machine.panel.reset();
    machine.sticky.clear();
}

#[unsafe(export_name = "cuda_cudaSimReport")]
extern "C" fn report(text: Pointer<c_char>, room: usize) -> usize {
    let report = lock("cudaSimReport").machine.panel.report();
    let _ = text.set_text(room, &report);
    report.len()
}
