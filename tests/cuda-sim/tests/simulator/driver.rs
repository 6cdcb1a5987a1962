//! Devices, contexts, faults, counters and the `run` script.

use std::process::Command;
use std::ptr::null_mut;

use cuda_sim::control::{RUN, expect_violation, fail, get, report, reset, set, simulate};
use cudarc::driver::sys::{self, CUstreamCaptureMode};

use crate::rig::{Compiler, allocate, compile, enter, kernel, launch, passes, stream, twins, upload};

/// Calls `child` in a forked process, and returns its wait status.
fn in_child(child: impl FnOnce() -> u32) -> i32 {
    let mut status = 0;
    // SAFETY: the child leaves without running the test's exit handlers.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(child() as i32),
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    status
}

#[test]
fn the_host_cannot_dereference_a_device_pointer() {
    passes(|| {
        let address = upload(&[1u32]);
        // SAFETY: the read faults, in a process made for that.
        let status = in_child(|| unsafe { (address as *const u32).read_volatile() });
        assert_eq!(libc::WTERMSIG(status), libc::SIGSEGV);
    });
}

#[test]
fn use_after_free_is_caught() {
    twins("no live allocation", |wrong| {
        let old = allocate(64);
        cu!(cuMemFree_v2(old));
        let new = allocate(64);
        cu!(cuMemsetD8_v2(if wrong { old } else { new }, 0, 64));
    });
}

#[test]
fn a_kernel_cannot_use_another_device_s_memory() {
    twins("device 1 uses memory of device 0", |wrong| {
        let on_first = allocate(4);
        enter(1);
        launch(kernel("*out = 1;"), [1, 1], null_mut(), [if wrong { on_first } else { allocate(4) }, 0]);
    });
}

#[test]
fn each_thread_needs_a_current_context() {
    twins("no context is current", |wrong| {
        let work = move || {
            if !wrong {
                enter(0);
            }
            allocate(4)
        };
        std::thread::spawn(work).join().unwrap();
    });
}

#[test]
fn an_empty_grid_is_caught() {
    twins("a bad launch shape", |wrong| launch(kernel(""), [(!wrong).into(), 32], null_mut(), [0; 2]));
}

#[test]
fn use_after_fork_fails_the_run_even_if_the_parent_does_not_notice() {
    twins("after fork", |wrong| {
        assert_eq!(libc::WEXITSTATUS(in_child(|| code!(cuInit(0)))), 3);
        if wrong {
            in_child(|| code!(cuCtxSynchronize()));
        }
    });
}

#[test]
fn a_free_waits_for_a_foreign_stream() {
    twins("cuMemFree_v2 synchronises the context", |wrong| {
        set("foreign_stream", 1);
        let buffer = allocate(4);
        if wrong {
            cu!(cuMemFree_v2(buffer))
        } else {
            cu!(cuMemFreeAsync(buffer, stream()))
        }
        set("foreign_stream", 0);
    });
}

#[test]
fn allocating_during_a_capture_needs_relaxed_mode() {
    twins("graph capture", |wrong| {
        set("capture", 1);
        if !wrong {
            let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            cu!(cuThreadExchangeStreamCaptureMode(&mut mode));
        }
        allocate(4);
        set("capture", 0);
    });
}

#[test]
fn ptx_that_is_too_new_is_refused() {
    passes(|| {
        let ptx = compile(Compiler::Later, "");
        let mut module = null_mut();
        for (driver, capability, expected) in [(12080, 90, 222), (12090, 75, 218), (12090, 80, 0), (13000, 120, 0)] {
            set("driver_version", driver);
            set("compute_capability", capability);
            assert_eq!(code!(cuModuleLoadData(&mut module, ptx.as_ptr().cast())), expected);
        }
    });
}

#[test]
fn a_kernel_s_fault_poisons_its_context_alone() {
    passes(|| {
        fail("kernel.test", 700, 0, 1);
        launch(kernel(""), [1, 1], null_mut(), [0; 2]);
        assert_eq!(code!(cuStreamSynchronize(null_mut())), 700);
        assert_eq!(code!(cuMemAlloc_v2(&mut 0, 4)), 700);
        enter(1);
        allocate(4);
    });
}

#[test]
fn faults_and_settings_come_from_the_environment() {
    simulate(&[("CUDA_SIM", "memory=100,devices=3"), ("CUDA_SIM_FAIL", "cuMemAlloc_v2:999:1:2")], || {
        enter(2);
        assert_eq!([40; 5].map(|size| code!(cuMemAlloc_v2(&mut 0, size))), [0, 999, 999, 0, 2]);
        assert_eq!([get("faults"), get("calls.cuMemAlloc_v2"), get("calls.cuMemFree_v2")], [2, 5, 0]);
    });
}

#[test]
fn counters_show_leaks_and_survive_a_reset() {
    passes(|| {
        let [first, _] = [allocate(10), allocate(20)];
        cu!(cuMemFree_v2(first));
        assert_eq!([get("device_allocations"), get("peak_device_bytes"), get("context_synchronizations")], [2, 30, 1]);
        reset();
        assert_eq!([get("device_allocations"), get("peak_device_bytes"), get("live_device_allocations")], [0, 20, 1]);
        assert!(report().contains("\"live_device_bytes\": 20"));
    });
}

#[test]
fn a_misspelt_name_is_a_violation() {
    expect_violation(&[], "no counter", || _ = get("calls.cuMemAlloc"));
    expect_violation(&[], "no fault", || fail("cuMemAlloc", 2, 0, 1));
}

#[test]
fn libraries_and_symbols_can_be_left_out() {
    simulate(&[("CUDA_SIM_MISSING", "cuMemAllocAsync,nvcompBatchedZstdDecompressAsync,libnvcomp.so.5")], || {
        // SAFETY: these are the stand-ins, and nothing is called.
        unsafe {
            assert!(sys::culib().get::<fn()>("cuMemAllocAsync").is_err());
            assert!(sys::culib().get::<fn()>("cuMemFreeAsync").is_ok());
            let error = nvcomp_sys::Nvcomp::load("libnvcomp.so.6").unwrap_err().to_string();
            assert!(error.contains("nvcompBatchedZstdDecompressAsync"), "{error}");
        }
        assert!(!std::path::Path::new(&std::env::var("CUDA_SIM_DIR").unwrap()).join("libnvcomp.so.5").exists());
    });
}

#[test]
fn python_steers_the_simulator_and_its_status_is_passed_on() {
    let script = "import ctypes, cuda_sim, sys
cuda_sim.fail('cuInit', 34)
code = ctypes.CDLL('libcuda.so.1').cuInit(0)
assert cuda_sim.active() and cuda_sim.get('faults') == cuda_sim.report()['calls.cuInit'] == 1
sys.exit(code)";
    let status =
        Command::new(RUN).args(["python3", "-B", "-c", script]).env("PYTHONPATH", env!("CARGO_MANIFEST_DIR")).status();
    assert_eq!(status.unwrap().code(), Some(34));
}
