// Operations that the 32 lanes of a warp perform together. Every lane calls these functions, with the same arguments
// unless a comment says otherwise.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;

#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__

constexpr u32 LANES = 32;
constexpr u32 ALL_LANES = 0xffffffff;
// The warps of every thread block. src/gpu/kernels.rs launches with the same number.
constexpr u32 WARPS = 4;
constexpr u32 THREADS = WARPS * LANES;

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, 1) void

DEVICE u32 lane() { return threadIdx.x % LANES; }

// This warp's number in the grid.
DEVICE u32 warp() { return blockIdx.x * WARPS + threadIdx.x / LANES; }

// Turns an address from a table into a pointer to global memory. `__cvta_global_to_generic` would do the same, but with
// it NVRTC 12 never finishes compiling lz.cu.
template <typename T> DEVICE T* global(u64 address) {
    void* pointer = reinterpret_cast<void*>(address);
    __builtin_assume(__isGlobal(pointer));
    return static_cast<T*>(pointer);
}

// Returns the `value` that the lane `source` passes.
DEVICE u32 from_lane(u32 value, u32 source) { return __shfl_sync(ALL_LANES, value, source); }

// Returns a mask with a bit set for each lane whose `condition` is true.
DEVICE u32 lanes_where(bool condition) { return __ballot_sync(ALL_LANES, condition); }

// Counts the lanes of the mask `lanes` that are below this one.
DEVICE u32 lanes_below(u32 lanes) { return __popc(lanes & ((1u << lane()) - 1)); }

// Returns the sum of `value` over this lane and those below it (an inclusive scan).
DEVICE u32 running_sum(u32 value) {
#pragma unroll
    for (u32 step = 1; step < LANES; step *= 2) {
        u32 below = __shfl_up_sync(ALL_LANES, value, step);
        if (lane() >= step) value += below;
    }
    return value;
}

DEVICE u32 little_endian16(const u8* bytes) { return bytes[0] | bytes[1] << 8; }

DEVICE u32 little_endian32(const u8* bytes) { return little_endian16(bytes) | little_endian16(bytes + 2) << 16; }

// Copies between ranges that do not overlap, at any alignment, and touches no byte outside them.
DEVICE void copy(u8* to, const u8* from, u32 size) {
    if (size <= 2 * LANES) {
        if (lane() < size) to[lane()] = from[lane()];
        if (lane() + LANES < size) to[lane() + LANES] = from[lane() + LANES];
        return;
    }
    // The body is read as aligned words, which reach up to three bytes past it on either side. A head and a tail of
    // at least four bytes keep those inside the range.
    u32 head = 4 + (-(u32)((u64)to + 4) & 15);
    u32 vectors = (size - head - 4) / 16;
    u32 tail = head + vectors * 16 + lane();
    if (lane() < head) to[lane()] = from[lane()];
    if (tail < size) to[tail] = from[tail];

    uint4* body = reinterpret_cast<uint4*>(to + head);
    u32 skew = (u32)(u64)(from + head) & 15;
    if (skew == 0) {
        const uint4* aligned = reinterpret_cast<const uint4*>(from + head);
#pragma unroll 1
        for (u32 i = lane(); i < vectors; i += LANES) body[i] = aligned[i];
        return;
    }
    const u32* words = reinterpret_cast<const u32*>(from + head - skew % 4);
    u32 shift = skew % 4 * 8;
#pragma unroll 1
    for (u32 i = lane(); i < vectors; i += LANES) {
        const u32* w = words + 4 * i;
        u32 a = w[0], b = w[1], c = w[2], d = w[3], e = w[4];
        body[i] = make_uint4(__funnelshift_r(a, b, shift), __funnelshift_r(b, c, shift), __funnelshift_r(c, d, shift),
                             __funnelshift_r(d, e, shift));
    }
}
