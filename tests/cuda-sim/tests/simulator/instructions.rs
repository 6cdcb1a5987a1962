//! Compiled kernels give what Rust gives.

use half::{bf16, f16};

use crate::rig::{Compiler, noise, passes, run, run_with};

/// An expression in CUDA over the words `a`, `b` and `c`, and the same in Rust.
type Case = (&'static str, fn(u32, u32, u32) -> u32);

const PRELUDE: &str = r#"
    u32 i = blockIdx.x * 32 + t, a = in[3 * i], b = in[3 * i + 1], c = in[3 * i + 2];
    u64 w = (u64)a << 32 | b;
    float x = __uint_as_float(a), y = __uint_as_float(b), z = __uint_as_float(c);
    double d = __longlong_as_double(w);
    #define F(value) ((value) != (value) ? 1 : __float_as_uint(value))
    #define H(text, kind, value) [&] { unsigned short h; asm(text " %0, %1;" : "=h"(h) : kind(value)); return h; }()
    #define WIDEN(value) [&] { float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"((unsigned short)(value))); return f; }()
    #define R(text) [&] { u32 r; asm(text " %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b % 40), "r"(c % 40)); return r; }()
"#;

fn check(input: &[u32], cases: &[Case]) {
    check_with(Compiler::Shipped, input, cases);
}

fn check_with(compiler: Compiler, input: &[u32], cases: &[Case]) {
    passes(|| {
        let stores =
            cases.iter().enumerate().map(|(k, case)| format!("out[{} * i + {k}] = {};\n", cases.len(), case.0));
        let count = input.len() / 3;
        let output = run_with(
            compiler,
            &(PRELUDE.to_owned() + &stores.collect::<String>()),
            [count as u32 / 32, 32],
            input,
            count * cases.len(),
        );
        for (&[a, b, c], results) in input.as_chunks().0.iter().zip(output.chunks(cases.len())) {
            for ((text, expected), result) in cases.iter().zip(results) {
                assert_eq!(*result, expected(a, b, c), "{text} with {a:#x}, {b:#x}, {c:#x}");
            }
        }
    });
}

fn wide(a: u32, b: u32) -> u64 {
    u64::from(a) << 32 | u64::from(b)
}

fn float(bits: u32) -> f32 {
    f32::from_bits(bits)
}

fn bits(value: f32) -> u32 {
    if value.is_nan() { 1 } else { value.to_bits() }
}

/// Random words, of which many have few bits set, so that ties, zeros and infinities occur.
fn words() -> Vec<u32> {
    let masks = [!0, 0xffff_f000, 0xffff_8000, 0xff80_0000, 0xff, 0x8000_0001, !0];
    noise(3 * 8192).into_iter().zip(masks.into_iter().cycle()).map(|(word, mask)| word & mask).collect()
}

#[test]
fn integer_arithmetic_matches() {
    check(
        &words(),
        &[
            ("a * b + c - (a ^ ~b | c & 5)", |a, b, c| a.wrapping_mul(b).wrapping_add(c).wrapping_sub(a ^ !b | c & 5)),
            ("a / (b | 1) + a % (c | 1)", |a, b, c| (a / (b | 1)).wrapping_add(a % (c | 1))),
            ("(int)a / (short)(b | 1) >> (c & 31)", |a, b, c| {
                ((a as i32).wrapping_div((b | 1) as i16 as i32) >> (c & 31)) as u32
            }),
            ("w / (c | 1) >> (c & 63)", |a, b, c| ((wide(a, b) / u64::from(c | 1)) >> (c & 63)) as u32),
            ("(long long)w >> (c & 63)", |a, b, c| (wide(a, b) as i64 >> (c & 63)) as u32),
            ("__umulhi(a, b) ^ __mulhi(a, c)", |a, b, c| {
                ((u64::from(a) * u64::from(b)) >> 32) as u32
                    ^ ((i64::from(a as i32) * i64::from(c as i32)) >> 32) as u32
            }),
            ("__umul64hi(w, ~w)", |a, b, _| ((u128::from(wide(a, b)) * u128::from(!wide(a, b))) >> 64) as u32),
            ("min((int)a, (int)b) ^ max(a, c) ^ abs((int)c)", |a, b, c| {
                (a as i32).min(b as i32) as u32 ^ a.max(c) ^ (c as i32).unsigned_abs()
            }),
            (
                "(signed char)a < (short)b ? c : a < b",
                |a, b, c| if i16::from(a as i8) < b as i16 { c } else { (a < b).into() },
            ),
            ("__popc(a) | __clz(b) << 8 | __clzll(w) << 16", |a, b, _| {
                a.count_ones() | b.leading_zeros() << 8 | wide(a, b).leading_zeros() << 16
            }),
            ("__brev(a) ^ __ffs(b)", |a, b, _| a.reverse_bits() ^ ((b.trailing_zeros() + 1) % 33)),
            ("__byte_perm(a, b, c)", |a, b, c| {
                u32::from_le_bytes([0, 4, 8, 12].map(|at| wide(b, a).to_le_bytes()[(c >> at & 7) as usize]))
            }),
            ("__funnelshift_r(a, b, c)", |a, b, c| (wide(b, a) >> (c & 31)) as u32),
            ("__funnelshift_lc(a, b, c)", |a, b, c| (wide(b, a) << c.min(32) >> 32) as u32),
            ("R(\"bfe.s32\")", |a, b, c| {
                let spare = 64 - c % 40;
                (i64::from(a as i32) >> (b % 40)).checked_shl(spare).map_or(0, |field| field >> spare) as u32
            }),
            ("R(\"bfe.u32\")", |a, b, c| ((u64::from(a) >> (b % 40)) & ((1 << (c % 40)) - 1)) as u32),
            (
                "[&] { u32 r; asm(\"bfi.b32 %0, %1, %2, %3, 9;\" : \"=r\"(r) : \"r\"(a), \"r\"(b), \"r\"(c % 40)); return r; }()",
                |a, b, c| {
                    let field = 0x1ff_u32.unbounded_shl(c % 40);
                    b & !field | a.unbounded_shl(c % 40) & field
                },
            ),
            ("__brevll(w) >> 7 ^ __ffsll(w) ^ __popcll(w) << 8", |a, b, _| {
                let w = wide(a, b);
                (w.reverse_bits() >> 7) as u32 ^ ((w.trailing_zeros() + 1) % 65) ^ w.count_ones() << 8
            }),
            ("(w * 0x9e3779b185ebca87 << 31 | w * 0x9e3779b185ebca87 >> 33) >> 16", |a, b, _| {
                (wide(a, b).wrapping_mul(0x9e37_79b1_85eb_ca87).rotate_left(31) >> 16) as u32
            }),
            ("w * 5 >> (c & 63) | w * 5 << (-c & 63)", |a, b, c| wide(a, b).wrapping_mul(5).rotate_right(c) as u32),
            ("a << (c & 31) | a >> (-c & 31)", |a, _, c| a.rotate_left(c)),
            ("__usad(a, b, c) ^ __sad(a, c, b)", |a, b, c| {
                a.abs_diff(b).wrapping_add(c) ^ (a as i32).abs_diff(c as i32).wrapping_add(b)
            }),
            ("__fns(a, 0, 2) ^ __fns(a, 31, -1) << 8 ^ __fns(a, b & 31, 0) << 16", |a, b, _| {
                let rest = a & a.wrapping_sub(1);
                let second = if rest == 0 { !0 } else { rest.trailing_zeros() };
                let itself = if a >> (b & 31) & 1 == 0 { !0 } else { b & 31 };
                second ^ a.checked_ilog2().unwrap_or(!0) << 8 ^ itself << 16
            }),
            ("squares[a & 3] + steps[b & 1][c & 1] * 16 + step_rows[c & 1][a & 1] * 256", |a, b, c| {
                let step = |row: u32, column: u32| [[-1, 2], [-3, 4]][row as usize & 1][column as usize & 1];
                (a & 3).pow(2).wrapping_add_signed(step(b, c) * 16 + step(!c, a) * 256)
            }),
            ("[&] { static const u32 table[] = {3, 1, 4, 15}; return table[a & 3]; }()", |a, _, _| {
                [3, 1, 4, 15][a as usize & 3]
            }),
        ],
    );
}

#[test]
fn float_arithmetic_and_conversions_match() {
    check_with(
        Compiler::Later,
        &words(),
        &[
            ("F(x * y + z)", |a, b, c| bits(float(a) * float(b) + float(c))),
            ("F(fmaf(x, y, z))", |a, b, c| bits(float(a).mul_add(float(b), float(c)))),
            ("F((x - y) / z)", |a, b, c| bits((float(a) - float(b)) / float(c))),
            ("F((float)(d / z))", |a, b, c| bits((f64::from_bits(wide(a, b)) / f64::from(float(c))) as f32)),
            ("(x < y) | (x != z) << 1 | !(y > z) << 2", |a, b, c| {
                let not_greater = float(b).partial_cmp(&float(c)) != Some(std::cmp::Ordering::Greater);
                u32::from(float(a) < float(b)) | u32::from(float(a) != float(c)) << 1 | u32::from(not_greater) << 2
            }),
            ("F((float)w)", |a, b, _| bits(wide(a, b) as f32)),
            ("F((float)(int)a)", |a, _, _| bits(a as i32 as f32)),
            ("__double_as_longlong((double)(long long)w)", |a, b, _| (wide(a, b) as i64 as f64).to_bits() as u32),
            ("__float2int_rz(x) ^ __float2uint_rn(y)", |a, b, _| {
                float(a) as i32 as u32 ^ float(b).round_ties_even() as u32
            }),
            ("F(floorf(x))", |a, _, _| bits(float(a).floor())),
            ("__uint2float_rz(a) <= (double)a && __uint2float_ru(a) >= (double)a", |_, _, _| 1),
            ("H(\"cvt.rn.f16.f32\", \"f\", x)", |a, _, _| {
                if float(a).is_nan() { 0x7fff } else { f16::from_f32(float(a)).to_bits().into() }
            }),
            ("H(\"cvt.rn.bf16.f32\", \"f\", x)", |a, _, _| {
                if float(a).is_nan() { 0x7fff } else { bf16::from_f32(float(a)).to_bits().into() }
            }),
            ("F(WIDEN(c >> 16))", |_, _, c| bits(f16::from_bits((c >> 16) as u16).to_f32())),
        ],
    );
}

#[test]
fn a_double_is_rounded_to_a_half_only_once() {
    // Just above halfway between 1 and the next half. As an `f32` it would be a tie, and go down.
    let value = (1.0 + 2f64.powi(-11) + 2f64.powi(-40)).to_bits();
    check(
        &[(value >> 32) as u32, value as u32, 0].repeat(32),
        &[("H(\"cvt.rn.f16.f64\", \"d\", d)", |_, _, _| 0x3c01)],
    );
}

#[test]
fn lanes_exchange_values() {
    let lanes: Vec<_> = (0..32).flat_map(|lane| [lane, 0, 0]).collect();
    check(
        &lanes,
        &[
            ("__shfl_sync(~0, a, 37)", |_, _, _| 5),
            ("__shfl_sync(~0, a, 3, 8)", |a, _, _| a / 8 * 8 + 3),
            ("__shfl_up_sync(~0, a, 3, 16)", |a, _, _| if a % 16 < 3 { a } else { a - 3 }),
            ("__shfl_down_sync(~0, a, 5)", |a, _, _| if a + 5 > 31 { a } else { a + 5 }),
            ("__shfl_xor_sync(~0, (u64)a << 32, 6) >> 32", |a, _, _| a ^ 6),
            ("__ballot_sync(~0, a % 2)", |_, _, _| 0xaaaa_aaaa),
            ("__any_sync(~0, a == 9) + 2 * __all_sync(~0, a != 9) + 4 * __uni_sync(~0, b)", |_, _, _| 5),
            ("__match_any_sync(~0, a / 4)", |a, _, _| 15 << (a / 4 * 4)),
            ("__match_any_sync(~0, (u64)(a & 1) << 32)", |a, _, _| 0x5555_5555 << (a & 1)),
            ("[&] { int all; return __match_all_sync(~0, b, &all) - all; }()", |_, _, _| !1),
            ("[&] { int all; return __match_all_sync(~0, a / 31, &all) + all; }()", |_, _, _| 0),
            ("__syncthreads_count(a < 5) + 8 * __syncthreads_or(a == 3)", |_, _, _| 13),
        ],
    );
}

#[test]
fn instructions_of_later_compilers_match() {
    let products: Case = ("__dp4a(a, b, c)", |a, b, c| {
        (0..4).fold(c, |sum, k| sum.wrapping_add((a >> (8 * k) & 255) * (b >> (8 * k) & 255)))
    });
    let reductions: Case = ("__reduce_add_sync(~0, t) + __reduce_min_sync(~0, (int)t - 7)", |_, _, _| 496 - 7);
    check_with(Compiler::Later, &words(), &[products, reductions]);
}

#[test]
fn a_register_keeps_each_lane_s_value_as_changing_sets_of_lanes_write_it() {
    // Words choose the lanes that take a shared value, that add their own index, and that square what they hold.
    let body = r#"u32 v = 1, sum = 0;
        #define WHERE(word, text, operand) asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p " text "; }" \
            : "+r"(v) : "r"(word >> t & 1), "r"(operand))
        for (u32 i = 0; i < 3000; i += 3) {
            WHERE(in[i], "mov.u32 %0, %2", i);
            WHERE(in[i + 1], "add.u32 %0, %0, %2", t);
            WHERE(in[i + 2], "mad.lo.u32 %0, %0, %0, %2", 3);
            if (i % 5 == 0) sum += v ^ __shfl_sync(~0, v, i);
        }
        out[t] = sum;"#;
    let choose = |word: u32| [!0, 0, 1, 3, 0xf, 0xffff, 1 << 31, word][word as usize % 8];
    let masks: Vec<_> = noise(3000).into_iter().map(choose).collect();
    let mut values = [1_u32; 32];
    let mut sums = [0_u32; 32];
    for (i, &[copies, adds, squares]) in (0..).step_by(3).zip(masks.as_chunks().0) {
        for (t, value) in (0..).zip(&mut values) {
            *value = if copies >> t & 1 != 0 { i } else { *value };
            *value = value.wrapping_add(t * (adds >> t & 1));
            *value = if squares >> t & 1 != 0 { value.wrapping_pow(2).wrapping_add(3) } else { *value };
        }
        if i % 5 == 0 {
            sums = std::array::from_fn(|t| sums[t].wrapping_add(values[t] ^ values[i as usize % 32]));
        }
    }
    passes(|| assert_eq!(run(body, [1, 32], &masks, 32), sums));
}

#[test]
fn vectors_pass_through_shared_memory() {
    let body = "__shared__ uint4 words[32]; __shared__ ushort4 halves[32]; __shared__ ulonglong2 longs[32];
        words[t] = make_uint4(t, 1, 2, 3); halves[t] = make_ushort4(4, t, 5, 6); longs[t] = make_ulonglong2(7, t);
        __syncwarp();
        uint4 w = words[in[t]]; ushort4 h = halves[in[t]]; ulonglong2 l = longs[in[t]];
        out[t] = w.x + w.y * w.z * w.w + (h.x + h.y * h.z + h.w) * 100 + l.x * l.y * 100000;";
    let expected = (0..32).rev().map(|t| t + 6 + (10 + 5 * t) * 100 + 700_000 * t).collect::<Vec<u32>>();
    passes(|| assert_eq!(run(body, [1, 32], &(0..32).rev().collect::<Vec<_>>(), 32), expected));
}

#[test]
fn each_atomic_works_in_shared_and_global_memory() {
    for memory in ["(u32*)shared", "out"] {
        let body = format!(
            "__shared__ u64 shared[3]; u32* p = {memory}; if (t < 6) p[t] = 0; __syncthreads();
            atomicAdd(p, t); atomicXor(p + 1, t + 1); atomicOr(p + 2, 1 << t % 8); atomicMax(p + 3, t ^ 5);
            atomicAdd((u64*)p + 2, 0x80000001); __syncthreads(); if (t < 6) out[t] = p[t];"
        );
        passes(|| assert_eq!(run(&body, [1, 64], &[0], 6), [2016, 64, 255, 63, 64, 32]));
    }
}

#[test]
fn blocks_share_words_through_volatile_accesses() {
    let body = "volatile u32* p = in; p[t] = p[t ^ 1] | 8; out[blockIdx.x * 2 + t] = p[t] & 8;";
    passes(|| assert_eq!(run(body, [2, 2], &[1, 2], 4), [8; 4]));
}

#[test]
fn atomics_combine_across_warps_and_blocks() {
    passes(|| {
        let body = "__shared__ u32 sum; if (t == 0) sum = 0; __syncthreads(); atomicAdd(&sum, t); __syncthreads();
            if (t == 0) out[blockIdx.x] = atomicAdd(in, sum);";
        let mut totals = run(body, [3, 100], &[1], 3);
        totals.sort_unstable();
        assert_eq!(totals, [1, 4951, 9901]);
    });
}

#[test]
fn a_jump_table_sends_each_lane_its_own_way() {
    let body = r#"u32 v; asm("{ cases: .branchtargets one, two; brx.idx %1, cases; one: mov.u32 %0, 10; bra end;"
        "two: mov.u32 %0, 20; end: }" : "=r"(v) : "r"(in[t])); out[t] = v;"#;
    passes(|| assert_eq!(run(body, [1, 3], &[1, 0, 1], 3), [20, 10, 20]));
}

#[test]
fn a_generic_address_reaches_the_space_that_it_came_from() {
    let body = "__shared__ u32 a[2]; u32 b[2]; u32* places[] = {in + 3, a, b}; u32* p = places[in[t]];
        p[t & 1] = 5; out[t] = p[in[t] & 1] + 10 * __isShared(p) + 20 * __isLocal(p) + 30 * __isGlobal(p);";
    passes(|| assert_eq!(run(body, [1, 3], &[0, 1, 2, 0], 3), [35, 15, 25]));
}
