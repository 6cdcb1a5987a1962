//! The Rust interface of a read, as a caller uses it.

use std::{error::Error as _, fs, io, time::Duration};

use tempfile::TempDir;

use crate::{Array, DataType, Device, ErrorKind, Index, OpenOptions, Tensor};

/// A 4 x 3 array of bytes that counts from 0, with a chunk for each row.
fn counting() -> (TempDir, Array) {
    let folder = tempfile::tempdir().unwrap();
    let metadata = r#"{"zarr_format": 2, "shape": [4, 3], "chunks": [1, 3], "dtype": "|u1", "order": "C",
        "compressor": null, "filters": null, "fill_value": 0}"#;
    fs::write(folder.path().join(".zarray"), metadata).unwrap();
    for row in 0..4u8 {
        fs::write(folder.path().join(format!("{row}.0")), [0, 1, 2].map(|column| 3 * row + column)).unwrap();
    }
    let array = OpenOptions::new().device(Device::Cpu).open(folder.path()).unwrap().into_array().unwrap();
    (folder, array)
}

#[test]
fn unsigned_numbers_select_without_casts() {
    let (_folder, array) = counting();
    let rows: u64 = array.shape()[0];
    let read = |rows, columns| array.read((rows, columns)).map(|tensor| tensor.as_bytes().unwrap().to_vec());
    assert_eq!(read(Index::at(rows - 1), Index::range(1usize..)).unwrap(), [10, 11]);
    assert_eq!(read(Index::range(2..=rows - 1), Index::list([2usize, 0])).unwrap(), [8, 6, 11, 9]);
    assert_eq!(read(Index::range(-2..=-1), Index::at(0u8)).unwrap(), [6, 9]);
    assert_eq!(read(Index::range(3..=u64::MAX), Index::at(0)).unwrap(), [9]);
    // A number past `i64` must not wrap round to one that counts from the end.
    assert_eq!(read(Index::at(u64::MAX), Index::at(0)).unwrap_err().kind(), ErrorKind::Selection);
}

// Only that feature brings tokio's runtime.
#[cfg(feature = "remote")]
#[test]
fn a_pending_read_can_be_awaited() {
    let (_folder, array) = counting();
    let reads = futures_util::future::try_join_all((0..4).map(|row| array.select((row, 1)).submit().unwrap()));
    let tensors = tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(reads).unwrap();
    assert_eq!(tensors.iter().map(|tensor| tensor.as_bytes().unwrap()[0]).collect::<Vec<_>>(), [1, 4, 7, 10]);
}

#[test]
fn a_failed_read_keeps_the_systems_error_as_its_source() {
    let (folder, array) = counting();
    let chunk = folder.path().join("1.0");
    fs::remove_file(&chunk).unwrap();
    std::os::unix::fs::symlink(&chunk, &chunk).unwrap();
    let error = array.read(1).unwrap_err();
    let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    assert_eq!((error.key(), source.and_then(io::Error::raw_os_error)), (Some("1.0"), Some(libc::ELOOP)));
}

#[test]
fn a_read_fills_a_callers_device_memory_and_refuses_other_memory() {
    cuda_sim::control::simulate(&[], || {
        let (_folder, array) = counting();
        let memory = array.engine.allocate(Device::Cuda(1), vec![8], DataType::UInt8).unwrap();
        memory.upload(&[99; 8], Duration::from_secs(60)).unwrap();
        let host = Tensor::on_host(vec![6], DataType::UInt8).unwrap();
        // SAFETY: both tensors outlive the reads, have room for them, and are used by nothing else.
        let read = |start: *const u8, len| unsafe { array.select(1..3).read_into_device(start as u64, len, Some(1)) };
        assert!(read(memory.as_ptr(), 8).unwrap_err().to_string().contains("has 8 bytes"));
        assert!(read(host.as_ptr(), 6).unwrap_err().to_string().contains("not device memory"));
        read(memory.as_ptr().wrapping_add(1), 6).unwrap();
        assert_eq!(memory.to_host().unwrap().as_bytes().unwrap(), [99, 3, 4, 5, 6, 7, 8, 99]);
    });
}
