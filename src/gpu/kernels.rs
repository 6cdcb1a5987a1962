//! The kernels of `kernels/`, loaded on one device, and the constants that they read.

use std::{sync::Arc, time::Duration};

use super::{
    crc::{CRC32, CRC32C},
    tables::Tables,
};
use crate::{
    cuda::{Argument, Context, DeviceMemory, Function, Module, Stream},
    error::Result,
};

/// The warps of a thread block, as in `kernels/warp.cuh`.
const WARPS: u32 = 4;

const CONSTANT_BYTES: usize = 4096;

/// A valid stream that decodes to one zero byte, in each of nvCOMP's formats and in the order of `Format` in
/// `kernels/framing.cu`. nvCOMP gets it in place of a stream that is unfit for it.
const STAND_INS: [&[u8]; 4] = [
    &[0x28, 0xb5, 0x2f, 0xfd, 0x20, 0x01, 0x09, 0x00, 0x00, 0x00],
    &[0x63, 0x00, 0x00],
    &[0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff, 0x63, 0x00, 0x00, 0x8d, 0xef, 0x02, 0xd2, 1, 0, 0, 0],
    &[0x10, 0x00],
];

/// The entry points of the kernels, and the device addresses of their constants.
pub struct Kernels {
    pub assemble: Function,
    pub expand_rows: Function,
    pub check_crc32c: Function,
    pub sum_fletcher32: Function,
    pub check_fletcher32: Function,
    pub decode_blosclz: Function,
    pub decode_lz4: Function,
    pub parse_lz4: Function,
    pub parse_blosclz: Function,
    pub zstd_walk: Function,
    pub zstd_entropy: Function,
    pub zstd_scan: Function,
    pub inflate: Function,
    pub fill_tiles: Function,
    pub chase_words: Function,
    pub sum_tiles: Function,
    pub check_sums: Function,
    pub frame_streams: Function,
    pub verify_streams: Function,
    pub crc32_tables: u64,
    pub crc32c_tables: u64,
    /// The address and the size of each of the [`STAND_INS`].
    pub stand_ins: [(u64, u32); 4],
    _constants: Arc<DeviceMemory>,
}

impl Kernels {
    /// Loads the modules and uploads the constants. This blocks, and waits for all work on the device.
    pub fn load(context: &'static Context, timeout: Duration) -> Result<Self> {
        let memory = Arc::new(DeviceMemory::new(context, CONSTANT_BYTES)?);
        let mut tables = Tables::new(memory.address()..memory.address() + CONSTANT_BYTES as u64);
        let [crc32_tables, crc32c_tables] = [CRC32, CRC32C].map(|polynomial| tables.push(&[polynomial.tables()]));
        let stand_ins = STAND_INS.map(|stream| (tables.push(stream), stream.len() as u32));
        assert!(tables.size() <= CONSTANT_BYTES);
        // SAFETY: the memory is new, and has room for the tables.
        unsafe { crate::memory::upload(context, memory.address(), tables.bytes(), memory.clone(), None, timeout) }?;

        let assemble = Module::load(context, include_str!("../../kernels/assemble.ptx"))?;
        let crc32c = Module::load(context, include_str!("../../kernels/crc32c.ptx"))?;
        let fletcher32 = Module::load(context, include_str!("../../kernels/fletcher32.ptx"))?;
        let framing = Module::load(context, include_str!("../../kernels/framing.ptx"))?;
        let lz = Module::load(context, include_str!("../../kernels/lz.ptx"))?;
        let zstd = Module::load(context, include_str!("../../kernels/zstd.ptx"))?;
        let inflate = Module::load(context, include_str!("../../kernels/inflate.ptx"))?;
        let tiles = Module::load(context, include_str!("../../kernels/tiles.ptx"))?;
        let sparse = Module::load(context, include_str!("../../kernels/sparse.ptx"))?;
        let sums = Module::load(context, include_str!("../../kernels/sums.ptx"))?;
        Ok(Self {
            assemble: assemble.function(c"assemble")?,
            expand_rows: sparse.function(c"expand_rows")?,
            check_crc32c: crc32c.function(c"check_crc32c")?,
            sum_fletcher32: fletcher32.function(c"sum_fletcher32")?,
            check_fletcher32: fletcher32.function(c"check_fletcher32")?,
            decode_blosclz: lz.function(c"decode_blosclz")?,
            decode_lz4: lz.function(c"decode_lz4")?,
            parse_lz4: lz.function(c"parse_lz4")?,
            parse_blosclz: lz.function(c"parse_blosclz")?,
            zstd_walk: zstd.function(c"zstd_walk")?,
            zstd_entropy: zstd.function(c"zstd_entropy")?,
            zstd_scan: zstd.function(c"zstd_scan")?,
            inflate: inflate.function(c"inflate")?,
            fill_tiles: tiles.function(c"fill_tiles")?,
            chase_words: tiles.function(c"chase_words")?,
            sum_tiles: sums.function(c"sum_tiles")?,
            check_sums: sums.function(c"check_sums")?,
            frame_streams: framing.function(c"frame_streams")?,
            verify_streams: framing.function(c"verify_streams")?,
            crc32_tables,
            crc32c_tables,
            stand_ins,
            _constants: memory,
        })
    }
}

/// Queues a kernel with a warp for each of `count` items.
///
/// # Safety
///
/// The conditions of [`Stream::launch`] apply.
pub unsafe fn launch(stream: &Stream, kernel: &Function, count: u32, arguments: &[&dyn Argument]) -> Result<()> {
    if count == 0 {
        return Ok(());
    }
    // SAFETY: the caller vouches for the arguments.
    unsafe { stream.launch(kernel, count.div_ceil(WARPS), WARPS * 32, arguments) }
}
