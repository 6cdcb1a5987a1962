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

/// Warps of a block, as in `kernels/warp.cuh`.
const WARPS: u32 = 4;

const CONSTANT_BYTES: usize = 4096;

/// The byte 0 as one stream in each of nvCOMP's formats, in the order of `Format` in `kernels/framing.cu`.
const STAND_INS: [&[u8]; 4] = [
    &[0x28, 0xb5, 0x2f, 0xfd, 0x20, 0x01, 0x09, 0x00, 0x00, 0x00],
    &[0x63, 0x00, 0x00],
    &[0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff, 0x63, 0x00, 0x00, 0x8d, 0xef, 0x02, 0xd2, 1, 0, 0, 0],
    &[0x10, 0x00],
];

pub struct Kernels {
    pub assemble: Function,
    pub check_crc32c: Function,
    pub decode_blosclz: Function,
    pub decode_lz4: Function,
    pub frame_streams: Function,
    pub verify_streams: Function,
    pub crc32_tables: u64,
    pub crc32c_tables: u64,
    /// Their addresses and sizes.
    pub stand_ins: [(u64, u32); 4],
    _constants: Arc<DeviceMemory>,
}

impl Kernels {
    /// It blocks, and waits for all work on the device.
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
        let framing = Module::load(context, include_str!("../../kernels/framing.ptx"))?;
        let lz = Module::load(context, include_str!("../../kernels/lz.ptx"))?;
        Ok(Self {
            assemble: assemble.function(c"assemble")?,
            check_crc32c: crc32c.function(c"check_crc32c")?,
            decode_blosclz: lz.function(c"decode_blosclz")?,
            decode_lz4: lz.function(c"decode_lz4")?,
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
/// As for [`Stream::launch`].
pub unsafe fn launch(stream: &Stream, kernel: &Function, count: u32, arguments: &[&dyn Argument]) -> Result<()> {
    if count == 0 {
        return Ok(());
    }
    // SAFETY: the caller vouches for the arguments.
    unsafe { stream.launch(kernel, count.div_ceil(WARPS), WARPS * 32, arguments) }
}
