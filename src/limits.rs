//! Every limit on what a store or a caller may ask of the reader. Each lies far above the needs of real data, and is
//! checked before the memory or the time that it guards is spent.

/// The largest metadata document, in bytes. The consolidated metadata of 100,000 arrays takes about 100 MB, and a
/// parsed document takes about ten times its size.
pub const METADATA_BYTES: u64 = 256 << 20;

/// The most values in one metadata document. Each takes about a hundred bytes once parsed, and an array's metadata has
/// fewer than a hundred.
pub const METADATA_VALUES: usize = 1 << 24;

/// The most dimensions of an array, which is also the limit of NumPy 1 and of tensorstore.
pub const RANK: usize = 32;

/// The most levels of shards within shards. Real stores use one level, and rarely two.
pub const SHARD_DEPTH: usize = 8;

/// The most codecs and filters in one chain.
pub const CODECS: usize = 32;

/// The most missing values of one array, and the most entries in a `cast_value` codec's map. Every element is compared
/// with each of them.
pub const SPECIAL_VALUES: usize = 1024;

/// The most levels of groups within groups. This also ends a walk that a symbolic link leads in a circle.
pub const GROUP_DEPTH: usize = 32;

/// The largest decoded chunk, in bytes. Blosc and LZ4 stop at 2 GiB, and the largest chunks in use are a tenth of that.
pub const CHUNK_BYTES: u64 = 4 << 30;

/// The most bytes that are read of a remote object whose server does not state its length, so that an endless response
/// ends.
pub const UNSIZED_BYTES: u64 = 16 << 30;

/// The most inner chunks of one shard. Its index takes 16 bytes for each, and is held in memory.
pub const SHARD_CHUNKS: u64 = 1 << 24;

/// The most chunks of an irregular grid, summed over its dimensions. Their edges are held in memory.
pub const GRID_EDGES: u64 = 1 << 22;

/// The largest dictionary that an LZMA header may ask for, in bytes. It is four times that of the highest preset.
pub const LZMA_DICTIONARY: u32 = 256 << 20;

/// The largest factor by which the data between two codecs may exceed its decoded size. It is the ratio of the widest
/// type to the narrowest.
pub const WIDENING: u64 = 16;

/// Returns the largest stored size of a chunk of `decoded` bytes. A compressor adds little, but a filter may widen the
/// elements. A larger chunk is refused before it is read.
pub fn stored_bytes(decoded: usize) -> u64 {
    (2 * decoded as u64 + (1 << 20)).max(8 * decoded.min(16 << 20) as u64)
}

/// The most entries and chunks of a text coordinate that is compared between stores, and the most bytes of each chunk.
/// A larger coordinate is compared by its stored bytes.
pub const TEXTS: u64 = 1 << 20;
pub const TEXT_CHUNKS: u64 = 1024;
pub const TEXT_BYTES: usize = 16 << 20;

/// Entries of a coordinate of numbers that `sel` searches, each of which takes 32 bytes. A century of minutes has fewer.
pub const LABELS: u64 = 1 << 26;

/// Rows of an AnnData store, for which the starts of a sparse matrix or the codes of a categorical are held in memory.
/// The largest atlases have a tenth as many cells.
pub const ANNDATA_ROWS: u64 = 1 << 30;

/// Columns of a sparse matrix, each of which takes some bytes to select. Peaks of chromatin number a few millions.
pub const SPARSE_COLUMNS: u64 = 1 << 27;

/// Results of one variable's statistics, each of which takes 80 bytes. A global grid of 137 levels has half as many.
pub const STATISTICS: u64 = 1 << 28;

/// The largest numeric array that is compared between stores, in decoded bytes. All of it is read in each store.
pub const COMPARED_BYTES: u64 = 16 << 30;

/// Entries of a time coordinate that is held in memory, for offsets that are durations or for sources side by side.
/// A century of seconds has more, and a century of minutes a fifth of it.
pub const TIMES: u64 = 1 << 28;

/// The most shards of one array that `repack` writes, since it tracks each in memory. By default they hold 8 PiB.
pub const REPACKED_SHARDS: u64 = 1 << 24;

/// The most ranks of one job. Resuming on a different number of ranks takes time and memory for each, and the largest
/// jobs have a tenth as many.
pub const WORLD_SIZE: u64 = 1 << 20;

/// The most samples in one batch. Planning takes a few hundred bytes for each.
pub const BATCH_SIZE: u64 = 1 << 32;

/// The most threads that a handle may ask for. Each has a stack and scratch memory, and large machines have a few
/// hundred cores.
pub const THREADS: usize = 1024;

/// The most elements that a GPU read takes from one chunk. The assembly kernel counts rows and groups in 32 bits, and
/// this leaves room for two more tiles.
pub const GPU_ELEMENTS: usize = u32::MAX as usize - 2048;

/// The most memory that a table of references takes while it is built. That is enough for about 200 million references,
/// or for a hundred times the inline chunks of a real set.
pub const REFERENCE_TABLE_BYTES: u64 = 8 << 30;

/// The largest reference set in JSON, in bytes once decompressed. A reference takes about a hundred.
pub const REFERENCE_JSON_BYTES: u64 = 32 << 30;

/// The most references that a set's `gen` may make. Each takes microseconds to render, however small the set is.
pub const GENERATED_REFERENCES: u64 = 1 << 25;

/// The largest Icechunk snapshot or manifest, or Parquet file of references, in bytes. A flatbuffer cannot be larger.
pub const REFERENCE_FILE_BYTES: u64 = 2 << 30;

/// The most rows in one Parquet file of references. kerchunk writes 100,000 by default.
pub const RECORD_ROWS: u64 = 1 << 25;
