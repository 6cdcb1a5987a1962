//! Wrong kernels.

use cuda_sim::control::{expect_violation, get, set};

use crate::rig::{allocate, download, enter, kernel, launch, passes, run, twins, upload};

/// Runs `body` with each of two texts in place of `$`, over the input 0, 1, ..., 63. The second must give `expected`.
fn kernel_twins(text: &str, shape: [u32; 2], body: &str, [wrong, right]: [&str; 2], expected: fn(u32) -> u32) {
    twins(text, |is_wrong| {
        set("step_limit", 100_000);
        let input = (0..64).collect::<Vec<_>>();
        let count = shape[0] * shape[1];
        let output = run(&body.replace('$', if is_wrong { wrong } else { right }), shape, &input, count as usize);
        assert_eq!(output, (0..count).map(expected).collect::<Vec<_>>());
    });
}

#[test]
fn an_access_out_of_bounds_is_caught_in_every_space() {
    kernel_twins("out of bounds, at offset 256", [1, 64], "out[t] = in[t + $];", ["1", "0"], |t| t);
    kernel_twins("write of 4 bytes", [1, 64], "(out - $)[t] = 7;", ["1", "0"], |_| 7);
    let shared = "__shared__ u32 a[$], b[64]; a[t] = t; b[t] = 1; __syncthreads(); out[t] = a[t ^ 1] + b[t ^ 1];";
    kernel_twins("out of bounds of every shared", [1, 64], shared, ["63", "64"], |t| (t ^ 1) + 1);
    let local = "u32 a[64]; for (int i = 0; i < 64; i++) a[in[i]] = i; out[t] = a[in[t] + $];";
    kernel_twins("out of bounds of local", [1, 64], local, ["1", "0"], |t| t);
}

#[test]
fn a_misaligned_load_is_caught() {
    kernel_twins("misaligned", [1, 32], "out[t] = *(u32*)((char*)in + $);", ["2", "4"], |_| 1);
    let vector = "uint4 v = *(uint4*)(in + $); out[t] = v.x + v.y + v.z + v.w;";
    kernel_twins("misaligned", [1, 32], vector, ["2", "4"], |_| 4 + 5 + 6 + 7);
}

#[test]
fn an_uninitialised_read_is_caught() {
    kernel_twins("uninitialised at offset 0", [1, 32], "out[t] $ in[t];", ["+=", "="], |t| t);
    let shared = "__shared__ u32 a[32]; if (t < $) a[t] = t; __syncwarp(); out[t] = a[t ^ 1];";
    kernel_twins("uninitialised shared", [1, 32], shared, ["31", "32"], |t| t ^ 1);
}

#[test]
fn a_missing_barrier_is_caught_even_where_the_values_come_out_right() {
    let body = "__shared__ u32 a[64]; a[t] = in[t]; $; out[t] = a[t & 31 ^ 1];";
    kernel_twins("a barrier is missing", [1, 32], body, ["", "__syncwarp()"], |t| t ^ 1);
    kernel_twins("a barrier is missing", [1, 64], body, ["__syncwarp()", "__syncthreads()"], |t| t & 31 ^ 1);
    kernel_twins("a barrier is missing", [1, 32], body, ["in[t] = __shfl_sync(~0, t, 0)", "__syncwarp()"], |t| t ^ 1);
}

#[test]
fn a_row_that_a_warp_writes_at_once_remembers_each_lane() {
    // The row starts and ends in the middle of the shadow's words.
    let body = "__shared__ u32 a[64]; a[t + 5] = t; out[t] = a[in[t] + 5 + (t == 30 ? $ : 0)];";
    kernel_twins("race with the write by thread 31", [1, 32], body, ["1", "0"], |t| t);
    let body = "__shared__ u32 a[64]; a[t + 5] = 7; __syncwarp(); out[t] = a[in[t] + $];";
    kernel_twins("uninitialised shared", [1, 32], body, ["4", "5"], |_| 7);
    kernel_twins("uninitialised shared", [1, 32], body, ["6", "5"], |_| 7);
}

#[test]
fn overwriting_what_other_lanes_read_needs_a_barrier() {
    let body = "out[t] = in[5]; $; if (t == 31) in[5] = 0;";
    kernel_twins("race with the read by several lanes", [1, 32], body, ["", "__syncwarp()"], |_| 5);
    kernel_twins(
        "race with the read by several warps",
        [1, 64],
        &body.replace("31", "63"),
        ["__syncwarp()", "__syncthreads()"],
        |_| 5,
    );
}

#[test]
fn a_barrier_orders_only_the_lanes_in_its_mask() {
    let body = "in[t] = t + 1; __syncwarp(t < 16 ? 0xffff : 0xffff0000); out[t] = in[t ^ $] != 0;";
    kernel_twins("a barrier is missing", [1, 32], body, ["16", "1"], |_| 1);
}

#[test]
fn blocks_race_unless_they_use_atomics() {
    let body = "out[blockIdx.x] = 0; $;";
    kernel_twins("another block", [2, 1], body, ["in[0] += 1", "atomicAdd(in, 1)"], |_| 0);
}

#[test]
fn a_non_coherent_load_of_written_memory_is_caught() {
    let body = "in[t] = 9; __syncwarp(); out[t] = $(in + (t ^ 1));";
    kernel_twins("non-coherent", [1, 32], body, ["__ldg", "*"], |_| 9);
}

#[test]
fn a_wrong_mask_is_caught() {
    let body = "out[t] = __shfl_sync($, in[1], 0) + in[t];";
    kernel_twins("not in its own mask", [1, 32], body, ["0xffff", "~0"], |t| t + 1);
    let body = "u32 v = 1; if (t < 16) v = __shfl_sync($, in[t], 1); __syncthreads(); out[t] = v;";
    kernel_twins("a deadlock", [1, 32], body, ["~0", "0xffff"], |_| 1);
}

#[test]
fn an_endless_loop_is_caught() {
    let body = "volatile u32* p = in + t; while (*p != 100) *p += $; out[t] = *p;";
    kernel_twins("an endless loop", [1, 32], body, ["0", "1"], |_| 100);
}

#[test]
fn an_unknown_instruction_or_modifier_is_refused() {
    for body in ["out[t] = __sinf(in[t]);", "out[t] = __fadd_rz(in[t], 0.1f);"] {
        expect_violation(&[], "unknown PTX", || {
            enter(0);
            run(body, [1, 1], &[0], 1);
        });
    }
}

#[test]
fn sectors_show_coalescing() {
    passes(|| {
        run("out[t] = in[t];", [1, 32], &[0; 32], 32);
        assert_eq!([get("sectors_read.test"), get("sectors_written.test"), get("launches")], [4, 4, 1]);
        run("out[t] = in[(t * 13 & 15) * 8];", [1, 32], &[0; 128], 32);
        assert_eq!([get("sectors_read"), get("sectors")], [4 + 16, 28]);
    });
}

#[test]
fn lanes_meet_again_after_they_diverge() {
    passes(|| {
        let body = "u32 v = in[t]; if (__builtin_expect(v == 0, 0)) v = atomicAdd(in + 32, 1);
            for (u32 i = 0; i < in[33]; i++) v = v * v + i;
            out[t] = v;";
        let count = |first| {
            let before = get("warp_instructions");
            let mut input = [1000; 34];
            input[0] = first;
            run(body, [1, 32], &input, 32);
            get("warp_instructions") - before
        };
        let together = count(1);
        let diverged = count(0);
        assert!(together > 1000 && (together + 1..together + 30).contains(&diverged), "{together}, {diverged}");
    });
}

#[test]
fn lanes_may_meet_at_different_warp_barriers() {
    // The comments keep the compiler from merging the two.
    let body = r#"if (t < 16) { in[t] = 1; asm volatile("bar.warp.sync -1; // low" ::: "memory"); out[t] = in[t + 16]; }
        else { in[t] = 2; asm volatile("$ // high" ::: "memory"); out[t] = in[t - 16]; }"#;
    kernel_twins("a barrier is missing", [1, 32], body, ["", "bar.warp.sync -1;"], |t| 2 - t / 16);
}

#[test]
fn a_long_block_keeps_its_checks_when_its_shadow_is_trimmed() {
    // It touches more pages, and passes more barriers, than are tracked at once.
    let body = "__shared__ u32 a[2]; a[t] = t; u32 n = in[0];
        for (u32 i = 0; i < n; i++) out[i * 256 + t + 2] = i;
        for (u32 i = 0; i < n * 128; i++) __syncwarp();
        u32 v = out[(t ^ 1) + 2 + 256] + a[t ^ 1]; $; a[t] = v; __syncwarp(); in[t] = a[t ^ 1];";
    twins("a barrier is missing", |wrong| {
        let input = upload(&[17_000u32; 2]);
        let function = kernel(&body.replace('$', if wrong { "" } else { "__syncwarp()" }));
        launch(function, [1, 2], std::ptr::null_mut(), [allocate(17_000 << 10), input]);
        assert_eq!(download::<u32>(input, 2), [1, 2]);
    });
}
