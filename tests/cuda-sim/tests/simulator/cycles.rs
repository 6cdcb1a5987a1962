//! Cycles, lanes and bank conflicts, of kernels that are written in PTX so that the counts can be worked out by hand.

use std::ffi::CString;

use cuda_sim::control::{expect_violation, get, reset, set};

use crate::rig::{enter, launch, load, passes, upload};

/// Runs `body`, which starts in cycle 6 with every register ready: `%r0` is the thread's index, and `%rd0` points to
/// zeros. The `ret` after it takes one cycle more.
fn run(body: &str, shape: [u32; 2]) {
    let ptx = format!(
        ".version 8.0\n.target sm_70\n.visible .entry test(.param .u64 zeros) {{
        .shared .align 16 .b8 table[8192];
        ld.param.u64 %rd0, [zeros]; mov.u32 %r0, %tid.x; nanosleep 0; nanosleep 0; nanosleep 0; nanosleep 0;
        {body} ret; }}"
    );
    launch(load(&CString::new(ptx).unwrap()), shape, std::ptr::null_mut(), [upload(&[0_u8; 65536]), 0]);
    cu!(cuCtxSynchronize());
}

/// The cycles around a body, which are also its instructions.
const OVERHEAD: i64 = 7;

fn counted(counter: &str, body: &str, shape: [u32; 2]) -> i64 {
    set("count_cycles", 1);
    reset();
    run(body, shape);
    assert_eq!(get(counter), get(&format!("{counter}.test")));
    get(counter)
}

fn chain(body: &str, threads: u32) -> i64 {
    counted("chain_cycles", body, [1, threads]) - OVERHEAD
}

#[test]
fn an_instruction_waits_for_its_operands() {
    passes(|| {
        let user = "add.u32 %r2, %r1, 1;";
        for (producer, latency) in [
            ("add.u32 %r9, %r0, 1;", 1),
            ("add.u32 %r1, %r0, 1;", 5),
            ("mov.b64 {%r9, %r1}, %rd0;", 5),
            ("vote.sync.ballot.b32 %r1, 1, -1;", 5),
            ("shfl.sync.up.b32 %r1, %r0, 1, 0, -1;", 30),
            ("ld.global.u32 %r1, [%rd0];", 250),
            ("atom.global.add.u32 %r1, [%rd0], 1;", 250),
        ] {
            assert_eq!(chain(&format!("{producer} {user}"), 32), latency + 1, "{producer}");
        }
        assert_eq!(chain(&format!("st.shared.u32 [table], 1; ld.shared.u32 %r1, [table]; {user}"), 1), 1 + 30 + 1);
        assert_eq!(chain("ld.global.u32 %r1, [%rd0]; st.global.u32 [%rd0], %r1;", 1), 250 + 1);
        let two_loads = "ld.global.u32 %r1, [%rd0]; ld.global.u32 %r2, [%rd0+32]; add.u32 %r3, %r1, %r2;";
        assert_eq!(chain(two_loads, 1), 1 + 250 + 1);
    });
}

#[test]
fn a_sector_is_quick_from_its_arrival_until_others_displace_it() {
    passes(|| {
        let twice = |between: &str, second: &str| {
            chain(&format!("ld.global.u32 %r1, [%rd0]; {between} {second}; add.u32 %r3, %r2, 1;"), 1)
        };
        let wait = "add.u32 %r9, %r1, 1;";
        assert_eq!(twice(wait, "ld.global.u32 %r2, [%rd0+28]"), 251 + 35 + 1);
        assert_eq!(twice(wait, "ld.global.u32 %r2, [%rd0+32]"), 251 + 250 + 1);
        assert_eq!(twice(wait, "ld.volatile.global.u32 %r2, [%rd0+28]"), 251 + 250 + 1);
        assert_eq!(twice("", "ld.global.u32 %r2, [%rd0+28]"), 250 + 1);
        for (others, latency) in [(1023, 35), (1024, 250)] {
            let loads: String = (1..=others).map(|k| format!("ld.global.u32 %r9, [%rd0+{}];", 32 * k)).collect();
            assert_eq!(twice(&loads, "ld.global.u32 %r2, [%rd0]"), 1 + others + latency + 1);
        }
    });
}

#[test]
fn divergent_paths_run_one_after_the_other() {
    passes(|| {
        let body = "setp.lt.u32 %p1, %r0, 8; @%p1 bra low;
            add.u32 %r1, %r0, 1; add.u32 %r2, %r1, 1; bra end;
            low: add.u32 %r3, %r0, 1; add.u32 %r4, %r3, 1; end:";
        assert_eq!(chain(body, 8), 6 + 6);
        assert_eq!(chain(body, 32), 6 + 7 + 6);
        assert_eq!(get("active_lanes"), 32 * (OVERHEAD + 2) + 24 * 3 + 8 * 2);
    });
}

#[test]
fn a_block_barrier_joins_the_clocks_of_the_warps() {
    passes(|| {
        // The first warp waits for memory before the barrier, and the second warp after it.
        let body = "setp.lt.u32 %p1, %r0, 32; @%p1 ld.global.u32 %r1, [%rd0]; @%p1 add.u32 %r2, %r1, 1; $
            @!%p1 ld.global.u32 %r1, [%rd0+32]; @!%p1 add.u32 %r2, %r1, 1;";
        assert_eq!(chain(&body.replace('$', ""), 64), 5 + 251 + 2);
        assert_eq!(chain(&body.replace('$', "bar.sync 0;"), 64), 5 + 251 + 1 + 251);
    });
}

#[test]
fn a_launch_counts_its_slowest_block_and_the_sum_of_all() {
    passes(|| {
        // Two of the three blocks read the same sector, and neither has it from the other.
        let body = "setp.ne.u32 %p1, %ctaid.x, 0; @%p1 ld.global.u32 %r1, [%rd0]; add.u32 %r2, %r1, 1;";
        let slow = OVERHEAD + 5 + 251;
        assert_eq!(counted("block_cycles", body, [3, 64]), 2 * slow + OVERHEAD + 5 + 2);
        assert_eq!(get("chain_cycles"), slow);
        run(body, [3, 64]);
        assert_eq!(get("chain_cycles"), 2 * slow);
    });
}

#[test]
fn lanes_conflict_when_they_want_different_words_of_one_bank() {
    passes(|| {
        let conflicts = |stride: u32, access: &str| {
            counted("bank_conflicts", &format!("mad.lo.u32 %r1, %r0, {stride}, table; {access}"), [1, 32])
        };
        for (stride, expected) in [(4, 0), (8, 1), (128, 31), (132, 0)] {
            assert_eq!(conflicts(stride, "st.shared.u32 [%r1], 0;"), expected, "{stride}");
        }
        assert_eq!(conflicts(1, "st.shared.u8 [%r1], 0;"), 0);
        assert_eq!(conflicts(8, "st.shared.u64 [%r1], 0;"), 0);
        assert_eq!(conflicts(16, "st.shared.u64 [%r1], 0;"), 2);
        assert_eq!(conflicts(16, "st.shared.v4.u32 [%r1], {0, 0, 0, 0};"), 0);
        assert_eq!(conflicts(128, "st.shared.v4.u32 [%r1], {0, 0, 0, 0};"), 4 * 7);
        let written = "st.shared.u32 [%r1], 0; bar.warp.sync -1;";
        assert_eq!(conflicts(4, &format!("{written} ld.shared.u32 %r2, [table];")), 0);
        assert_eq!(conflicts(4, &format!("{written} atom.shared.add.u32 %r2, [table], 1;")), 31);
    });
}

#[test]
fn cycles_that_were_not_counted_cannot_be_read_as_zero() {
    expect_violation(&[], "there is no counter", || {
        enter(0);
        run("", [1, 1]);
        get("chain_cycles");
    });
}
