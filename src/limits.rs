//! Every limit on what a store or a caller may ask of the reader. Each is far above real data, and is checked before
//! the memory or time that it guards is spent.

/// Bytes of one metadata document. Consolidated metadata of 100,000 arrays takes about 100 MB, and a parsed
/// document takes some ten times its size.
pub const METADATA_BYTES: u64 = 256 << 20;

/// Values in one metadata document, each of which takes about a hundred bytes once parsed. An array has under a hundred.
pub const METADATA_VALUES: usize = 1 << 24;

/// Dimensions of an array: the most that NumPy 1 and tensorstore can hold.
pub const RANK: usize = 32;

/// Shards within shards. Real stores use one level, rarely two.
pub const SHARD_DEPTH: usize = 8;

/// Codecs and filters in one chain.
pub const CODECS: usize = 32;

/// Missing values of one array, or entries of a `cast_value` codec's map. Every element is compared with each.
pub const SPECIAL_VALUES: usize = 1024;

/// Groups within groups. It also ends a walk that a symbolic link leads in a circle.
pub const GROUP_DEPTH: usize = 32;

/// Decoded bytes of one chunk. Blosc and LZ4 stop at 2 GiB, and the largest chunks in use are a tenth of that.
pub const CHUNK_BYTES: u64 = 4 << 30;

/// Bytes of a remote object whose server does not say its length, so that an endless answer ends.
pub const UNSIZED_BYTES: u64 = 16 << 30;

/// Inner chunks of one shard, whose index of 16 bytes a chunk is held in memory.
pub const SHARD_CHUNKS: u64 = 1 << 24;

/// Chunks along all the dimensions of a grid that is not regular, added up. Their edges are held in memory.
pub const GRID_EDGES: u64 = 1 << 22;

/// Bytes of the dictionary that an LZMA header may ask for: four times that of the highest preset.
pub const LZMA_DICTIONARY: u32 = 256 << 20;

/// How many times larger data may be between two codecs than decoded: the widest type against the narrowest.
pub const WIDENING: u64 = 16;

/// The most bytes stored for `decoded` bytes: a compressor adds little, and a filter may widen the elements. A larger
/// chunk is refused before it is read.
pub fn stored_bytes(decoded: usize) -> u64 {
    (2 * decoded as u64 + (1 << 20)).max(8 * decoded.min(16 << 20) as u64)
}

/// Entries and chunks of a coordinate of text that is compared between stores, and bytes of each chunk. A larger one
/// is compared by its stored bytes.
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

/// Decoded bytes of an array of numbers that is compared between stores, all of which is read in each.
pub const COMPARED_BYTES: u64 = 16 << 30;

/// Entries of a time coordinate that is held in memory, for offsets that are durations or for sources side by side.
/// A century of seconds has more, and a century of minutes a fifth of it.
pub const TIMES: u64 = 1 << 28;

/// Ranks of one job. Resuming on other ranks takes time and memory for each, and the largest jobs have a tenth of it.
pub const WORLD_SIZE: u64 = 1 << 20;

/// Samples of one batch, each of which takes some hundred bytes to plan.
pub const BATCH_SIZE: u64 = 1 << 32;

/// Threads that a handle may ask for, each with a stack and scratch memory. Large machines have some hundred cores.
pub const THREADS: usize = 1024;

/// Elements that a GPU read takes from one chunk. The assemble kernel counts rows and groups in 32 bits, and this
/// leaves room for two more tiles.
pub const GPU_ELEMENTS: usize = u32::MAX as usize - 2048;

/// Bytes that a table of references takes while it is built: enough for some 200 million, or for a hundred times the
/// inline chunks of a real set.
pub const REFERENCE_TABLE_BYTES: u64 = 8 << 30;

/// Bytes of a reference set in JSON, once decompressed. A reference takes about a hundred.
pub const REFERENCE_JSON_BYTES: u64 = 32 << 30;

/// References that a set's `gen` makes. Each takes microseconds to render, however small the set is.
pub const GENERATED_REFERENCES: u64 = 1 << 25;

/// Bytes of an Icechunk snapshot or manifest, or of a Parquet file of references. A flatbuffer cannot be larger.
pub const REFERENCE_FILE_BYTES: u64 = 2 << 30;

/// Rows of one Parquet file of references. kerchunk writes 100,000 by default.
pub const RECORD_ROWS: u64 = 1 << 25;
