// Converts numbers by a short list of steps, which src/gpu/convert.rs compiles from a conversion. Each step rounds
// as its twin in src/cpu/convert.rs does. A number is held as its bits, with zeros above them unless it is an i64.
#pragma once
#include "unshuffle.cuh"

enum Operation : u32 {
    // The operand is how many of the 64 bits the number does not use.
    SWAP_BYTES = 0,
    EXTEND_SIGN = 1,
    // The operand is a mask.
    KEEP_BITS = 2,
    HAS_BITS = 3,
    F16_TO_F32 = 4,
    BF16_TO_F32 = 5,
    F32_TO_F16 = 6,
    F32_TO_BF16 = 7,
    F32_TO_F64 = 8,
    I64_TO_F64 = 9,
    U64_TO_F64 = 10,
    F64_TO_F32 = 11,
    I64_TO_F32 = 12,
    U64_TO_F32 = 13,
    // These truncate, and set the last bit if anything was lost, so that a further rounding gives what a single one
    // would.
    F64_TO_ODD_F32 = 14,
    I64_TO_ODD_F32 = 15,
    U64_TO_ODD_F32 = 16,
    // The operand is the greatest value of the integer type.
    F64_TO_SIGNED = 17,
    F64_TO_UNSIGNED = 18,
    // The operand is a number.
    MISSING_I64 = 19,
    MISSING_F32 = 20,
    MISSING_F64 = 21,
    MULTIPLY_F32 = 22,
    MULTIPLY_F64 = 23,
    ADD_F32 = 24,
    ADD_F64 = 25,
    // The operand is the address of a Time.
    I64_TO_TIME = 26,
    F64_TO_TIME = 27,
    // The operand is the address of each mean with its deviation.
    NORMALISE_F32 = 28,
    NORMALISE_F64 = 29,
    // The first marks the numbers that have the operand's bits, and the second replaces all marked ones by its operand.
    MARK_MISSING = 30,
    BLANK_MARKED = 31,
    // A negative i64 is out of range, unless it is "not a time".
    REFUSE_NEGATIVE = 32,
    // The operand is how many months a number counts for.
    MONTHS_TO_DAYS = 33,
    // This marks the numbers that are NaN, and no others. The operand is positive infinity in their type.
    MARK_NAN = 34,
};

struct __align__(16) Step {
    u64 operand;
    Operation operation;
};

struct __align__(16) Conversion {
    u64 steps;
    u32 step_count;
    // The sizes are those of one real number. A complex number has two parts.
    u32 source_size;
    u32 output_size;
    u32 source_parts;
    u32 output_parts;
    // How many parts matter to the output.
    u32 passes;
};
static_assert(sizeof(Step) == 16 && sizeof(Conversion) == 32, "the host's layout");

// A time is `value * unit + origin` nanoseconds, reckoned in 128 bits.
struct Time {
    i64 unit;
    u64 origin_low;
    i64 origin_high;
};

constexpr u64 NOT_A_TIME = 1ull << 63;

DEVICE float f32(u64 number) { return __uint_as_float((u32)number); }
DEVICE double f64(u64 number) { return __longlong_as_double(number); }
DEVICE u64 bits(float value) { return __float_as_uint(value); }
DEVICE u64 bits(double value) { return __double_as_longlong(value); }

DEVICE u64 swap_bytes(u64 n) { return (u64)__byte_perm(n, 0, 0x0123) << 32 | __byte_perm(n >> 32, 0, 0x0123); }

DEVICE float from_f16(u16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

DEVICE u16 to_f16(float value) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

DEVICE u32 to_bf16(u32 n) { return (f32(n) != f32(n) ? n | 0x400000 : n + 0x7fff + (n >> 16 & 1)) >> 16; }

template <typename T> DEVICE u64 odd(float cut, T value) { return bits(cut) | ((T)cut != value); }

DEVICE u64 to_signed(double value, i64 most) { return value != value ? 0 : max(min(__double2ll_rz(value), most), ~most); }

DEVICE u64 to_unsigned(double value, u64 most) { return value != value ? 0 : min(__double2ull_rz(value), most); }

// Adds the origin to a count of nanoseconds, and says whether the sum fits 64 bits.
DEVICE bool add_origin(u64 low, i64 high, const Time& time, u64& sum) {
    sum = low + time.origin_low;
    return high + time.origin_high + (sum < low) == (i64)sum >> 63;
}

// Days from 1970 to the start of a month. A month beyond the reach of nanoseconds gives a day that is beyond it too.
DEVICE u64 months_to_days(i64 count, i64 months_each) {
    constexpr i64 REACH = 4096;
    int months = max(min(max(min(count, REACH), -REACH) * months_each, REACH), -REACH);
    // Years are counted from March, so that a leap day is the last of its year.
    u32 since_year_0 = months + 1970 * 12 - 2, years = since_year_0 / 12, month = since_year_0 % 12;
    return (i64)(365 * years + years / 4 - years / 100 + years / 400 + (153 * month + 2) / 5) - 719468;
}

DEVICE bool integer_to_time(const Time& time, u64& n) {
    return n == NOT_A_TIME || add_origin(n * time.unit, __mul64hi(n, time.unit), time, n);
}

DEVICE bool float_to_time(const Time& time, u64& n) {
    double nanoseconds = f64(n) * (double)time.unit;
    n = NOT_A_TIME;
    if (nanoseconds != nanoseconds) return true;
    double size = fabs(nanoseconds);
    if (size >= 0x1p126) return false;
    // Both halves are exact, since scaling by a power of two is.
    u64 high = __double2ull_rz(size * 0x1p-64), low = __double2ull_rz(size - (double)high * 0x1p64);
    return nanoseconds < 0 ? add_origin(-low, ~high + (low == 0), time, n) : add_origin(low, high, time, n);
}

// `stats(k)` is the entry of number k in the table of means and deviations.
// Returns the bits of those of the `present` numbers that are times which 64 bits cannot hold.
template <typename Stats> DEVICE u32 convert(const Conversion& conversion, Stats stats, u32 present, u64 (&n)[GROUP]) {
    u32 out_of_range = 0;
    u32 marked = 0;
#pragma unroll 1
    for (u32 i = 0; i < conversion.step_count; i++) {
        Step step = global<const Step>(conversion.steps)[i];
        u64 operand = step.operand;
#define STEP(OPERATION, RESULT) \
    case OPERATION:             \
        EACH(k) n[k] = RESULT;  \
        break;
        switch (step.operation) {
            STEP(SWAP_BYTES, swap_bytes(n[k]) >> operand)
            STEP(EXTEND_SIGN, (i64)(n[k] << operand) >> operand)
            STEP(KEEP_BITS, n[k] & operand)
            STEP(HAS_BITS, (n[k] & operand) != 0)
            STEP(F16_TO_F32, bits(from_f16(n[k])))
            STEP(BF16_TO_F32, n[k] << 16)
            STEP(F32_TO_F16, to_f16(f32(n[k])))
            STEP(F32_TO_BF16, to_bf16(n[k]))
            STEP(F32_TO_F64, bits((double)f32(n[k])))
            STEP(I64_TO_F64, bits(__ll2double_rn(n[k])))
            STEP(U64_TO_F64, bits(__ull2double_rn(n[k])))
            STEP(F64_TO_F32, bits(__double2float_rn(f64(n[k]))))
            STEP(I64_TO_F32, bits(__ll2float_rn(n[k])))
            STEP(U64_TO_F32, bits(__ull2float_rn(n[k])))
            STEP(F64_TO_ODD_F32, odd(__double2float_rz(f64(n[k])), f64(n[k])))
            STEP(I64_TO_ODD_F32, odd(__ll2float_rz(n[k]), (i64)n[k]))
            STEP(U64_TO_ODD_F32, odd(__ull2float_rz(n[k]), n[k]))
            STEP(F64_TO_SIGNED, to_signed(f64(n[k]), operand))
            STEP(F64_TO_UNSIGNED, to_unsigned(f64(n[k]), operand))
            STEP(MISSING_I64, n[k] == operand ? NOT_A_TIME : n[k])
            STEP(MISSING_F32, f32(n[k]) == f32(operand) ? 0x7fc00000 : n[k])
            STEP(MISSING_F64, f64(n[k]) == f64(operand) ? 0x7ff8ull << 48 : n[k])
            STEP(MULTIPLY_F32, bits(f32(n[k]) * f32(operand)))
            STEP(MULTIPLY_F64, bits(f64(n[k]) * f64(operand)))
            STEP(ADD_F32, bits(f32(n[k]) + f32(operand)))
            STEP(ADD_F64, bits(f64(n[k]) + f64(operand)))
            STEP(BLANK_MARKED, marked >> k & 1 ? operand : n[k])
            STEP(MONTHS_TO_DAYS, n[k] == NOT_A_TIME ? n[k] : months_to_days(n[k], operand))
            case MARK_MISSING:
                EACH(k) marked |= (n[k] == operand) << k;
                break;
            case MARK_NAN:
                marked = 0;
                EACH(k) marked |= ((n[k] & (operand | (operand - 1))) > operand) << k;
                break;
            case REFUSE_NEGATIVE:
                EACH(k) out_of_range |= (n[k] > NOT_A_TIME) << k;
                break;
            case I64_TO_TIME:
                EACH(k) out_of_range |= !integer_to_time(*global<const Time>(operand), n[k]) << k;
                break;
            case F64_TO_TIME:
                EACH(k) out_of_range |= !float_to_time(*global<const Time>(operand), n[k]) << k;
                break;
            case NORMALISE_F32:
                EACH(k) if (present >> k & 1) {
                    float2 entry = global<const float2>(operand)[stats(k)];
                    n[k] = bits((f32(n[k]) - entry.x) / entry.y);
                }
                break;
            case NORMALISE_F64:
                EACH(k) if (present >> k & 1) {
                    double2 entry = global<const double2>(operand)[stats(k)];
                    n[k] = bits((f64(n[k]) - entry.x) / entry.y);
                }
                break;
        }
#undef STEP
    }
    return out_of_range & present;
}
