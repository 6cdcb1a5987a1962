// Verifies the checksum that a stream carries of its own output.
#include "checksum.cuh"
#include "job.cuh"
#include "xxhash.cuh"

// Each warp takes one tile. Adler-32 and CRC-32 are linear, so it adds the tile's share to the sums of its stream.
KERNEL sum_tiles(Work work, const CrcTables* crc32) {
    if (warp() >= work.tile_count) return;
    Tile tile = work.tile(warp());
    Job& job = work.job(tile.job);
    if (!work.is_live(job)) return;
    Span span = span_of(job, tile.index);
    const u8* data = global<const u8>(job.stream.target) + span.start;
    u32 size = span.end - span.start;
    u32 following = job.stream.target_size - span.end;
    if (job.check == ADLER32) {
        AdlerSums sums = adler_sums(data, size, following);
        if (lane() < 2) atomicAdd(&job.sums[lane()], lane() == 0 ? sums.plain : sums.weighted);
    } else if (job.check == CRC32) {
        u32 share = crc_skip(crc(span.start == 0 ? ~0u : 0, data, size, crc32), following, crc32);
        if (lane() == 0) atomicXor(&job.sums[0], share);
    }
}

// Each warp compares one stream's sums with the checksum that the stream carries.
KERNEL check_sums(Work work) {
    if (warp() >= work.job_count) return;
    const Job& job = work.job(warp());
    if (job.check == UNCHECKED || !work.is_live(job)) return;
    u32 size = job.stream.target_size;
    u32 sum = job.check == ADLER32 ? adler32({job.sums[0], job.sums[1]}, size)
              : job.check == CRC32 ? ~job.sums[0]
                                   : (u32)xxh64(global<const u8>(job.stream.target), size);
    if (sum != job.expected_sum) refuse(work.status(job), WRONG_CHECKSUM);
}
