//! `nvcomp-sys` and the stand-ins agree with NVIDIA's real libraries and headers, which need no GPU for this.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::ptr::null_mut;

use cuda_sim::control::{RUN, simulate};
use nvcomp_sys::{Alignments, Error, Format, Nvcomp, v5, v6};

use crate::rig::tools;

const FORMATS: [Format; 4] = [Format::Lz4, Format::Zstd, Format::Deflate, Format::Gzip];

fn package(major: u32) -> PathBuf {
    tools().join(format!("nvcomp{major}/nvidia/libnvcomp"))
}

fn load(path: impl AsRef<Path>) -> Result<Nvcomp, Error> {
    // SAFETY: the tests load only nvCOMP, its stand-in and the C library.
    unsafe { Nvcomp::load(path.as_ref()) }
}

fn real(major: u32) -> Nvcomp {
    load(package(major).join(format!("lib64/libnvcomp.so.{major}"))).unwrap()
}

fn temp_size(nvcomp: &Nvcomp, format: Format, count: usize, size: usize) -> Option<usize> {
    // SAFETY: the stream is null.
    unsafe { nvcomp.temp_size(format, count, size, count * size, null_mut()) }.ok()
}

/// Has the C compiler check a program against a folder of headers.
fn compiles(source: &str, includes: &[PathBuf]) {
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-x", "c", "-"]).args(includes.iter().map(|path| format!("-I{}", path.display())));
    let mut compiler = compiler.stdin(Stdio::piped()).spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}

#[test]
fn the_real_libraries_have_every_symbol_and_answer_queries() {
    for (major, version) in [(5, "5.3.0"), (6, "6.0.0")] {
        let nvcomp = real(major);
        assert_eq!(nvcomp.version().to_string(), version);
        let expected = [[1, 1], [1, 8], [4, 1], [1, 1]].map(|[input, temp]| Alignments { input, output: 1, temp });
        assert_eq!(FORMATS.map(|format| nvcomp.alignments(format).unwrap()), expected);
        assert_eq!(temp_size(&nvcomp, Format::Zstd, 100, 1024), Some(1_000_800));
        assert!(temp_size(&nvcomp, Format::Zstd, 1, Format::Zstd.max_stream_bytes()).is_some());
        assert!(temp_size(&nvcomp, Format::Zstd, 1, Format::Zstd.max_stream_bytes() + 1).is_none());
    }
}

#[test]
fn what_is_not_nvcomp_is_an_error_that_says_why() {
    assert!(load("/no/libnvcomp.so.6").unwrap_err().to_string().contains("/no/libnvcomp.so.6"));
    assert!(load("libc.so.6").unwrap_err().to_string().contains("nvcompGetProperties"));
}

/// C assertions that a module's structs and constants are those of the headers.
macro_rules! assertions {
    ($abi:ident) => {
        assertions!($abi:
            nvcompProperties_t { version, cudart_version }
            nvcompAlignmentRequirements_t { input, output, temp }
            nvcompBatchedLZ4DecompressOpts_t { backend, sort_before_hw_decompress, data_type, bitshuffle_mode, reserved }
            nvcompBatchedZstdDecompressOpts_t { backend, reserved }
            nvcompBatchedDeflateDecompressOpts_t { backend, sort_before_hw_decompress, reserved }
            nvcompBatchedGzipDecompressOpts_t { backend, algorithm, sort_before_hw_decompress, reserved };
            NVCOMP_VER_MAJOR, NVCOMP_DECOMPRESS_BACKEND_CUDA, nvcompSuccess, nvcompErrorCannotDecompress
        )
    };
    ($abi:ident: $($type:ident { $($field:ident),* })*; $($constant:ident),*) => {
        [
            $((stringify!(sizeof($type)), size_of::<$abi::$type>()),
              $((stringify!(offsetof($type, $field)), std::mem::offset_of!($abi::$type, $field)),)*)*
            $((stringify!($constant), $abi::$constant as usize),)*
        ]
        .map(|(expression, value)| format!("_Static_assert({expression} == {value}, \"\");\n"))
        .concat()
    };
}

#[test]
fn structs_and_constants_match_the_real_headers() {
    // The headers want only `cudaStream_t` from the CUDA runtime.
    let stubs = tempfile::tempdir().unwrap();
    std::fs::write(stubs.path().join("cuda_runtime.h"), "typedef struct CUstream_st *cudaStream_t;").unwrap();
    let includes = ["lz4", "zstd", "deflate", "gzip"].map(|name| format!("#include <nvcomp/{name}.h>\n")).concat();
    for (major, assertions) in [(5, assertions!(v5)), (6, assertions!(v6))] {
        compiles(&(includes.clone() + &assertions), &[package(major).join("include"), stubs.path().into()]);
    }
}

#[test]
fn the_stand_ins_answer_queries_as_the_real_libraries_do() {
    for major in [5, 6] {
        simulate(&[], || {
            let real = real(major);
            let simulated =
                load(Path::new(&std::env::var("CUDA_SIM_DIR").unwrap()).join(format!("libnvcomp.so.{major}"))).unwrap();
            assert_eq!(real.version(), simulated.version());
            for format in FORMATS {
                assert_eq!(real.alignments(format).unwrap(), simulated.alignments(format).unwrap());
                for (count, size) in [(1, 1), (100, 1024), (7, 100_000), (100, 1 << 20), (1, 200 << 20)] {
                    let [real, simulated] =
                        [&real, &simulated].map(|nvcomp| temp_size(nvcomp, format, count, size).unwrap());
                    assert!(
                        real.abs_diff(simulated) <= real / 20,
                        "{format:?}, {count} of {size}: {real}, {simulated}"
                    );
                }
            }
        });
    }
}

fn exports(library: &Path) -> Vec<String> {
    let listing = Command::new("nm").args(["-D", "--defined-only"]).arg(library).output().unwrap().stdout;
    let listing = String::from_utf8(listing).unwrap();
    listing.lines().filter_map(|line| Some(line.split_once(" T ")?.1.split('@').next()?.to_owned())).collect()
}

#[test]
fn the_stand_ins_offer_no_function_that_nvidia_does_not() {
    let folder = String::from_utf8(Command::new(RUN).arg("--libraries").output().unwrap().stdout).unwrap();
    let offered =
        |name: &str| Some(exports(&Path::new(folder.trim()).join(name))).filter(|all| all.len() > 10).unwrap();
    let cuda = tools().join("cuda/nvidia");
    for (name, real) in [
        ("libnvcomp.so.5", package(5).join("lib64")),
        ("libnvcomp.so.6", package(6).join("lib64")),
        ("libcufile.so.0", cuda.join("cufile/lib")),
    ] {
        let real = exports(&real.join(name));
        offered(name).iter().for_each(|function| assert!(real.contains(function), "{name} has no {function}"));
    }
    // No wheel has the driver itself. A name that its header redefines is an old version with another signature.
    let functions = offered("libcuda.so.1").into_iter().filter(|name| !name.starts_with("cudaSim"));
    let header = "#include <cuda.h>\n#define QUOTE(name) #name\n#define EXPANDED(name) QUOTE(name)\n";
    let uses = functions.map(|name| {
        format!("void *use_{name} = {name}; _Static_assert(sizeof EXPANDED({name}) == sizeof QUOTE({name}), \"\");\n")
    });
    compiles(&(header.to_owned() + &uses.collect::<String>()), &[cuda.join("cuda_runtime/include")]);
}

#[test]
fn the_numbers_in_the_cufile_stand_in_are_those_of_its_header() {
    let facts = [
        "sizeof(CUfileError_t) == 8 && sizeof(CUfileDrvProps_t) == 56 && offsetof(CUfileDrvProps_t, fflags) == 32",
        "sizeof(CUfileDescr_t) == 24 && offsetof(CUfileDescr_t, handle) == 8 && CU_FILE_HANDLE_TYPE_OPAQUE_FD == 1",
        "CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE == 1 && CUFILE_PARAM_FORCE_COMPAT_MODE == 2",
        "CUFILE_PARAM_STREAM_MEMOPS_BYPASS == 11 && CUFILE_PARAM_PROPERTIES_BATCH_IO_TIMEOUT_MS == 11",
        "CU_FILE_DRIVER_NOT_INITIALIZED == 5001 && CU_FILE_DRIVER_ALREADY_OPEN == 5026",
    ];
    let source = facts.map(|fact| format!("_Static_assert({fact}, \"\");\n")).concat();
    let includes = ["cufile", "cuda_runtime"].map(|name| tools().join(format!("cuda/nvidia/{name}/include")));
    compiles(&format!("#include <stddef.h>\n#include <cufile.h>\n{source}"), &includes);
}
