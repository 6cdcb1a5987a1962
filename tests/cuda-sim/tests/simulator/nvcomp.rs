//! The nvCOMP stand-ins, called through `nvcomp-sys`.

use std::ptr::null_mut;

use cuda_sim::control::set;
use nvcomp_sys::{Batch, Format, Nvcomp};

use crate::rig::{allocate, download, passes, twins, upload};

const TEXT: &[u8] = b"aaaaaaaaaaaaaaaaaaaa";
/// One literal, a match of 14 and five literals.
const LZ4: &[u8] = b"\x1aa\x01\x00\x50aaaaa";
/// A single segment of 20 bytes, in one run-length block.
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd\x20\x14\xa3\x00\x00a";

fn deflate() -> Vec<u8> {
    miniz_oxide::deflate::compress_to_vec(TEXT, 6)
}

/// With a file name, and a checksum that is not verified.
fn gzip() -> Vec<u8> {
    [b"\x1f\x8b\x08\x08\0\0\0\0\0\x03name\0", &deflate()[..], b"\0\0\0\0\x14\0\0\0"].concat()
}

/// Decodes one stream after `change` has had its way with the call, and returns its output or its status.
fn decode(major: u32, format: Format, input: &[u8], change: impl FnOnce(&mut Batch)) -> Result<Vec<u8>, u32> {
    // SAFETY: the library is the stand-in, which checks every argument.
    unsafe {
        let nvcomp = Nvcomp::load(format!("libnvcomp.so.{major}")).unwrap();
        assert_eq!(nvcomp.version().major, major);
        let output = allocate(TEXT.len());
        let temp_bytes = nvcomp.temp_size(format, 1, TEXT.len(), TEXT.len(), null_mut()).unwrap();
        let mut batch = Batch {
            count: 1,
            inputs: upload(&[upload(input)]),
            input_sizes: upload(&[input.len()]),
            outputs: upload(&[output]),
            output_capacities: upload(&[TEXT.len()]),
            actual_sizes: allocate(8),
            statuses: allocate(4),
            temp: allocate(temp_bytes + 8),
            temp_bytes,
        };
        change(&mut batch);
        nvcomp.decompress(format, &batch, null_mut()).unwrap();
        match download(batch.statuses, 1)[0] {
            0 => Ok(download(output, download(batch.actual_sizes, 1)[0])),
            status => Err(status),
        }
    }
}

#[test]
fn both_abis_decode_every_format_and_report_a_small_output() {
    passes(|| {
        for (format, input) in
            [(Format::Lz4, LZ4), (Format::Zstd, ZSTD), (Format::Deflate, &deflate()), (Format::Gzip, &gzip())]
        {
            for major in [5, 6] {
                assert_eq!(decode(major, format, input, |_| {}).unwrap(), TEXT);
                assert_eq!(decode(major, format, input, |batch| batch.output_capacities = upload(&[19u64])), Err(12));
            }
        }
    });
}

#[test]
fn a_misaligned_deflate_input_is_caught() {
    twins("is misaligned", |wrong| {
        let skipped = if wrong { 2 } else { 4 };
        let input = upload(&[vec![0; skipped], deflate()].concat()) + skipped as u64;
        assert_eq!(decode(6, Format::Deflate, &deflate(), |batch| batch.inputs = upload(&[input])).unwrap(), TEXT);
    });
}

#[test]
fn wrong_scratch_or_tables_are_caught() {
    type Change = fn(&mut Batch);
    let cases: [(&str, Change); 3] = [
        ("the scratch has", |batch| batch.temp_bytes -= 1),
        ("the scratch is misaligned", |batch| batch.temp += 4),
        ("in no live allocation", |batch| batch.input_sizes = Vec::leak(vec![ZSTD.len()]).as_ptr() as u64),
    ];
    for (text, change) in cases {
        twins(text, |wrong| {
            assert_eq!(
                decode(5, Format::Zstd, ZSTD, |batch| if wrong {
                    change(batch)
                })
                .unwrap(),
                TEXT
            )
        });
    }
}

#[test]
fn streams_that_nvcomp_leaves_undefined_are_caught() {
    let cases = [
        ("a cut Zstd frame", Format::Zstd, ZSTD[..9].to_vec(), ZSTD.to_vec()),
        ("goes on after", Format::Zstd, ZSTD.repeat(2), ZSTD.to_vec()),
        ("without a content size", Format::Zstd, [&ZSTD[..4], &[0, 0], &ZSTD[6..]].concat(), ZSTD.to_vec()),
        ("several gzip members", Format::Gzip, gzip().repeat(2), gzip()),
        ("is corrupt", Format::Deflate, vec![0xff; 8], deflate()),
    ];
    for (text, format, bad, good) in cases {
        twins(text, |wrong| assert_eq!(decode(6, format, if wrong { &bad } else { &good }, |_| {}).unwrap(), TEXT));
    }
}

#[test]
fn corruption_is_a_status_for_lz4_and_where_the_test_allows_it() {
    passes(|| {
        assert_eq!(decode(6, Format::Lz4, &LZ4[..3], |_| {}), Err(12));
        set("nvcomp_corrupt", 1);
        assert_eq!(decode(6, Format::Deflate, &[0xff; 8], |_| {}), Err(12));
        set("nvcomp_corrupt", 2);
        assert_ne!(decode(6, Format::Deflate, &[0xff; 8], |_| {}).unwrap(), TEXT);
    });
}
