//! Wrong orderings between streams, and between the host and a stream.

use std::ptr::null_mut;

use cuda_sim::control::{get, resume, stall};

use crate::rig::{CUstream, allocate, download, kernel, launch, passes, pinned, record, stream, twins, upload};

fn follow(later: CUstream, earlier: CUstream) {
    cu!(cuStreamWaitEvent(later, record(earlier), 0));
}

#[test]
fn a_missing_event_wait_is_caught_whichever_stream_runs_first() {
    for reader_first in [false, true] {
        twins("a race at", |wrong| {
            let copy = kernel("out[t] = in[t];");
            let input = upload(&[1u32; 32]);
            let output = allocate(128);
            let writer = stream();
            let reader = stream();
            cu!(cuMemsetD32Async(input, 2, 32, writer));
            if !wrong {
                follow(reader, writer);
            }
            launch(copy, [1, 32], reader, [output, input]);
            cu!(cuStreamSynchronize(if reader_first { reader } else { writer }));
            cu!(cuCtxSynchronize());
            assert_eq!(download::<u32>(output, 32), [2; 32]);
        });
    }
}

#[test]
fn overwriting_what_another_stream_reads_is_caught() {
    twins("race", |wrong| {
        let buffer = upload(&[1u8; 64]);
        let target = allocate(64);
        let [reader, middle, writer] = [stream(), stream(), stream()];
        cu!(cuMemcpyDtoDAsync_v2(target, buffer, 64, reader));
        follow(middle, reader);
        follow(writer, if wrong { stream() } else { middle });
        cu!(cuMemsetD8Async(buffer + 63, 0, 1, writer));
    });
}

#[test]
fn neighbouring_bytes_do_not_race() {
    twins("race", |wrong| {
        let buffer = allocate(64);
        cu!(cuMemsetD8Async(buffer, 0, 33, stream()));
        cu!(cuMemsetD8Async(buffer + if wrong { 32 } else { 33 }, 0, 31, stream()));
    });
}

#[test]
fn a_pinned_buffer_reused_early_is_caught() {
    twins("reused early", |wrong| {
        let staging = pinned(100);
        let target = allocate(100);
        let stream = stream();
        staging.fill(1);
        cu!(cuMemcpyHtoDAsync_v2(target, staging.as_ptr().cast(), 100, stream));
        let event = record(stream);
        assert_eq!(code!(cuEventQuery(event)), 600);
        if !wrong {
            cu!(cuEventQuery(event));
        }
        staging[99] = 2;
        cu!(cuStreamSynchronize(stream));
        assert_eq!(download::<u8>(target, 100), [1; 100]);
    });
}

#[test]
fn a_download_holds_garbage_until_the_host_waits() {
    passes(|| {
        let staging = pinned(8);
        let source = upload(&[5u8; 8]);
        let stream = stream();
        staging.fill(5);
        cu!(cuMemcpyDtoHAsync_v2(staging.as_mut_ptr().cast(), source, 8, stream));
        assert_ne!(staging, [5; 8]);
        // The stream itself may use the bytes at once.
        cu!(cuMemcpyHtoDAsync_v2(source, staging.as_ptr().cast(), 8, stream));
        cu!(cuStreamSynchronize(stream));
        assert_eq!(staging, [5; 8]);
    });
}

#[test]
fn only_blocking_streams_follow_the_default_one() {
    twins("uninitialised", |wrong| {
        let source = allocate(8);
        let target = allocate(8);
        let stream = made!(cuStreamCreate(wrong.into()));
        // From pageable memory this returns before the bytes have arrived.
        cu!(cuMemcpyHtoD_v2(source, [0u8; 8].as_ptr().cast(), 8));
        cu!(cuMemcpyDtoDAsync_v2(target, source, 8, stream));
        cu!(cuStreamSynchronize(stream));
    });
}

#[test]
fn stream_ordered_memory_lives_between_its_allocation_and_its_free() {
    for (text, missing) in [("not ordered after the memory's allocation", 0), ("race", 1)] {
        twins(text, |wrong| {
            let owner = stream();
            let user = stream();
            let buffer = made!(cuMemAllocAsync(64, owner));
            if !(wrong && missing == 0) {
                follow(user, owner);
            }
            cu!(cuMemsetD8Async(buffer, 0, 64, user));
            if !(wrong && missing == 1) {
                follow(owner, user);
            }
            cu!(cuMemFreeAsync(buffer, owner));
        });
    }
}

#[test]
fn a_stalled_stream_holds_back_only_what_follows_it() {
    twins("waits for ever", |wrong| {
        let stalled = stream();
        let follower = stream();
        stall(stalled as usize);
        follow(follower, stalled);
        cu!(cuMemsetD8Async(allocate(8), 0, 8, null_mut()));
        cu!(cuStreamSynchronize(null_mut()));
        (0..5).for_each(|_| assert_eq!(code!(cuStreamQuery(follower)), 600));
        if !wrong {
            resume();
        }
        cu!(cuStreamSynchronize(follower));
        assert_eq!([get("host_synchronizations"), get("context_synchronizations")], [2, 0]);
    });
}

#[test]
fn a_host_function_runs_unasked_and_may_not_call_the_driver() {
    static SEEN: std::sync::OnceLock<u8> = std::sync::OnceLock::new();
    extern "C" fn callback(staging: *mut std::ffi::c_void) {
        if staging.is_null() {
            allocate(1);
        }
        // SAFETY: it is the pinned byte below.
        SEEN.get_or_init(|| unsafe { *staging.cast() });
    }
    twins("from a host function", |wrong| {
        let staging = pinned(1).as_mut_ptr().cast();
        let stream = stream();
        cu!(cuMemcpyDtoHAsync_v2(staging, upload(&[7u8]), 1, stream));
        cu!(cuLaunchHostFunc(stream, Some(callback), if wrong { null_mut() } else { staging }));
        assert_eq!(*SEEN.wait(), 7);
    });
}

#[test]
fn a_large_copy_arrives_whole() {
    passes(|| {
        let values = crate::rig::noise(100_003);
        assert_eq!(download::<u32>(upload(&values), values.len()), values);
    });
}
