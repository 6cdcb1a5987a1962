// The GPU's assembly pass, which writes decoded pieces to their places in the outputs. It unshuffles, swaps bytes,
// crops, flips, transposes, fills, normalises and casts on the way. src/gpu/assemble.rs builds its tables.
//
// A placement consists of rows along its last axis. A lane takes a group of four neighbours in a row, chosen so that
// they make one aligned store, and a warp takes a tile of such groups.
#include "convert.cuh"
#include "stream.cuh"

// A position or a distance in the piece, the output and the normalisation table, counted in elements.
struct Offsets {
    i64 source;
    i64 output;
    i64 stats;
};

struct __align__(16) Axis {
    Offsets step;
    // The address of each index's Offsets, or zero if the axis is strided.
    u64 list;
    u32 length;
};
static_assert(sizeof(Axis) == 48, "the host's layout");

// How a group is loaded.
enum Load : u32 { ONE_BY_ONE = 0, CONSECUTIVE = 1, PLANES = 2, FILL = 3 };

// The part of one placement that lies in one piece.
struct __align__(16) Task {
    Piece piece;
    // The first element of the placement. Its `source` counts from the start of the piece.
    Offsets base;
    // The range of the piece that this task may take elements from. Other tasks write the rest of the placement.
    i64 source_start;
    i64 source_end;
    u64 output;
    // The address of the axes, fastest first.
    u64 axes;
    u64 conversion;
    u32 rank;
    u32 groups_per_row;
    Load load;
    // Whether rows are consecutive in the output, and groups are placed to suit its alignment.
    u32 aligned_groups;
    // How many groups a warp takes at once. If their words of a plane may straddle, the last lane only helps to load.
    u32 groups_at_once;
};
static_assert(sizeof(Task) == 112, "the host's layout");

struct __align__(16) Tile {
    u64 task;
    u32 first_group;
    u32 end_group;
};

DEVICE Offsets advance(Offsets from, const Axis& axis, i64 index) {
    Offsets move = {axis.step.source * index, axis.step.output * index, axis.step.stats * index};
    if (axis.list) move = global<const Offsets>(axis.list)[index];
    return {from.source + move.source, from.output + move.output, from.stats + move.stats};
}

DEVICE void store_one(u64 address, u32 size, u64 number) {
    if (size == 4) {
        *global<u32>(address) = number;
    } else if (size == 8) {
        *global<u64>(address) = number;
    } else if (size == 2) {
        *global<u16>(address) = number;
    } else {
        *global<u8>(address) = number;
    }
}

DEVICE void store_vector(u64 address, u32 size, const u64 (&n)[GROUP]) {
    if (size == 4) {
        *global<uint4>(address) = make_uint4(n[0], n[1], n[2], n[3]);
    } else if (size == 8) {
        global<ulonglong2>(address)[0] = make_ulonglong2(n[0], n[1]);
        global<ulonglong2>(address)[1] = make_ulonglong2(n[2], n[3]);
    } else if (size == 2) {
        *global<ushort4>(address) = make_ushort4(n[0], n[1], n[2], n[3]);
    } else {
        *global<uchar4>(address) = make_uchar4(n[0], n[1], n[2], n[3]);
    }
}

// One lane's four elements.
struct Group {
    // The offsets of the first element, or those of the row's first element if the last axis is a list.
    Offsets start;
    u32 column;
    // Bit k is set if element k is this task's.
    u32 present;
};
constexpr u32 WHOLE = (1 << GROUP) - 1;

// One of the offsets of element `k`, which lies within its row.
DEVICE i64 offset(i64 Offsets::*which, const Group& group, const Axis& inner, u32 k) {
    return group.start.*which + (inner.list ? global<const Offsets>(inner.list)[group.column + k].*which : inner.step.*which * k);
}

DEVICE Group locate(const Task& task, const Axis* axes, const Axis& inner, u32 output_size, u32 number, bool active) {
    Offsets row = task.base;
    if (task.rank > 1) {
        u32 rest = number / task.groups_per_row;
        number -= rest * task.groups_per_row;
#pragma unroll 1
        for (u32 a = 1; a < task.rank; a++) {
            Axis axis = axes[a];
            row = advance(row, axis, rest % axis.length);
            rest /= axis.length;
        }
    }
    u32 first_output = ((u32)task.output >> (__ffs(output_size) - 1)) + (u32)row.output;
    i64 column = (i64)number * GROUP - (task.aligned_groups ? first_output % GROUP : 0);
    Group group = {inner.list ? row : advance(row, inner, column), (u32)column, 0};
    if (!active) return group;
    // Offsets rise along a row, so if both ends are this task's, all are.
    if (column >= 0 && column + GROUP <= inner.length && offset(&Offsets::source, group, inner, 0) >= task.source_start &&
        offset(&Offsets::source, group, inner, GROUP - 1) < task.source_end) {
        group.present = WHOLE;
        return group;
    }
#pragma unroll 1
    for (u32 k = 0; k < GROUP; k++) {
        if (group.column + k >= inner.length) continue;
        i64 source = offset(&Offsets::source, group, inner, k);
        group.present |= (source >= task.source_start && source < task.source_end) << k;
    }
    return group;
}

// Loads the real parts of a group, or with `part` 1 the imaginary ones.
DEVICE void load(const Task& task, const Conversion& conversion, const Axis& inner, const Group& group, u32 part,
                 u64 (&numbers)[GROUP]) {
    u32 size = conversion.source_size;
    u64 first = task.piece.address + group.start.source * size;
    if (task.load == PLANES && task.piece.shuffle == BYTE_SHUFFLE) {
        load_planes<BYTE_SHUFFLE>(task.piece, group.start.source, group.present, numbers);
    } else if (task.load == PLANES) {
        load_planes<BIT_SHUFFLE>(task.piece, group.start.source, group.present, numbers);
    } else if (task.load == CONSECUTIVE && group.present == WHOLE && (first & (GROUP * size - 1)) == 0) {
        load_vector(first, size, numbers);
    } else {
        EACH(k) if (group.present >> k & 1) {
            i64 element = task.load == FILL ? 0 : offset(&Offsets::source, group, inner, k);
            numbers[k] = load_one(task.piece, (element * conversion.source_parts + part) * size, size);
        }
    }
}

DEVICE void store(const Task& task, const Conversion& conversion, const Axis& inner, const Group& group, u32 part,
                  const u64 (&n)[GROUP]) {
    u32 size = conversion.output_size;
    if (task.aligned_groups && group.present == WHOLE) {
        store_vector(task.output + group.start.output * size, size, n);
        return;
    }
    EACH(k) if (group.present >> k & 1) {
        i64 element = offset(&Offsets::output, group, inner, k);
        store_one(task.output + (element * conversion.output_parts + part) * size, size, n[k]);
    }
}

KERNEL assemble(const Tile* tiles, u32 count, PieceStatus* pieces) {
    // No axis has fewer than two elements, so there are at most 32.
    __shared__ Axis all_axes[WARPS][LANES];
    if (warp() >= count) return;
    Tile tile = tiles[warp()];
    Task task = *global<const Task>(tile.task);
    PieceStatus* status = pieces + task.piece.status;
    if (status->checksum | status->refused) return;
    Conversion conversion = *global<const Conversion>(task.conversion);
    Axis* axes = all_axes[threadIdx.x / LANES];
    if (lane() < max(task.rank, 1)) axes[lane()] = global<const Axis>(task.axes)[lane()];
    __syncwarp();
    Axis inner = axes[0];

#pragma unroll 1
    for (u32 first = tile.first_group; first < tile.end_group; first += task.groups_at_once) {
        u32 number = min(first + lane(), tile.end_group - 1);
        bool active = number == first + lane() && lane() < task.groups_at_once;
        Group group = locate(task, axes, inner, conversion.output_size, number, active);
        u32 truths = 0;
        // A complex number goes through as two real ones.
#pragma unroll 1
        for (u32 part = 0; part < conversion.passes; part++) {
            u64 numbers[GROUP] = {};
            if (part < conversion.source_parts) {
                load(task, conversion, inner, group, part, numbers);
                auto stats = [&](u32 k) { return offset(&Offsets::stats, group, inner, k); };
                if (convert(conversion, stats, group.present, numbers)) atomicOr(&status->out_of_range, 1);
            }
            // Only a cast to bool takes two passes to one part: it is true if either part is.
            bool merging = conversion.passes > conversion.output_parts;
            if (merging) {
                EACH(k) truths |= (u32)numbers[k] << k;
                EACH(k) numbers[k] = truths >> k & 1;
                if (part == 0) continue;
            }
            store(task, conversion, inner, group, merging ? 0 : part, numbers);
        }
    }
}
