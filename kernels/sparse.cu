// Expands the rows of a CSR matrix into dense rows, with a warp for each row. src/cpu/sparse.rs has the scalar twin.
#include "warp.cuh"

// The host has made each row's columns distinct and less than `width`, so no two lanes write one element.
template <typename T>
DEVICE void expand_row(T* row, u32 width, const T* background, const u32* columns, const T* values, u32 count) {
    if (background) {
        for (u32 column = lane(); column < width; column += LANES) row[column] = background[column];
    } else {
        for (u32 column = lane(); column < width; column += LANES) row[column] = T();
    }
    __syncwarp();
    for (u32 entry = lane(); entry < count; entry += LANES) row[columns[entry]] = values[entry];
}

// Row `i` has the entries from `starts[i]` to `starts[i + 1]`, and begins at element `places[i]` of the output. Its other
// elements are those of the row `background`, or zeros if that is null. An element has `size` bytes.
KERNEL expand_rows(u8* output, u32 rows, u32 width, u32 size, const u64* places, const u32* starts, const u32* columns,
                   const u8* values, const u8* background) {
    if (warp() >= rows) return;
    u32 start = starts[warp()];
    u32 count = starts[warp() + 1] - start;
    u8* row = output + places[warp()] * size;
    columns += start;
    values += (u64)start * size;
#define EXPAND(T) expand_row((T*)row, width, (const T*)background, columns, (const T*)values, count)
    if (size == 1) EXPAND(u8);
    if (size == 2) EXPAND(u16);
    if (size == 4) EXPAND(u32);
    if (size == 8) EXPAND(u64);
    if (size == 16) EXPAND(uint4);
}
