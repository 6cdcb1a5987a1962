//! The cuFile stand-in.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use cuda_sim::control::{fail, get, set};

use crate::rig::{allocate, download, passes, stream, twins, upload};

/// Calls cuFile with integers and pointers, each of which takes one register, and gives the low half of its result.
macro_rules! cufile {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: the library is the stand-in, and the arguments are those of cufile.h.
        unsafe {
            let library = libloading::Library::new("libcufile.so.0").unwrap();
            let function = library.get::<extern "C" fn($(cufile!(@word $argument)),*) -> i64>(stringify!($name));
            function.unwrap()($($argument as usize),*) as i32
        }
    };
    (@word $argument:expr) => { usize };
}

fn register(contents: &[u8]) -> (File, usize) {
    let file = tempfile::tempfile().unwrap();
    let mut handle = 0;
    file.write_all_at(contents, 0).unwrap();
    let descriptor = [1, file.as_raw_fd() as u64, 0];
    assert_eq!(cufile!(cuFileHandleRegister(&raw mut handle, descriptor.as_ptr())), 0);
    (file, handle)
}

#[test]
fn bytes_move_both_ways_and_a_read_stops_at_the_end() {
    passes(|| {
        let (_file, handle) = register(b"abcdef");
        let buffer = upload(b"0123456789");
        assert_eq!(cufile!(cuFileWrite(handle, buffer, 2, 5, 8)), 2);
        assert_eq!(cufile!(cuFileRead(handle, buffer, 8, 3, 1)), 4);
        assert_eq!(download::<u8>(buffer, 10), b"0de8956789");
        // The file lacks O_DIRECT.
        assert_eq!([get("cufile_compat_bytes"), get("cufile_direct_bytes"), get("live_cufile_handles")], [6, 0, 1]);
    });
}

#[test]
fn an_asynchronous_read_takes_its_arguments_in_stream_order() {
    passes(|| {
        let (_file, handle) = register(b"abcdef");
        let buffer = allocate(6);
        let stream = stream();
        let [size, in_file, in_buffer, count] = [1, 2, 0, -1].map(std::cell::Cell::<i64>::new);
        assert_eq!(
            cufile!(cuFileReadAsync(
                handle,
                buffer,
                size.as_ptr(),
                in_file.as_ptr(),
                in_buffer.as_ptr(),
                count.as_ptr(),
                stream
            )),
            0
        );
        size.set(3);
        assert_eq!(count.get(), -1);
        cu!(cuStreamSynchronize(stream));
        assert_eq!((count.get(), download::<u8>(buffer, 3)), (3, b"cde".to_vec()));
    });
}

#[test]
fn a_read_into_a_buffer_that_a_stream_still_uses_is_caught() {
    twins("with the write by cuFileRead", |wrong| {
        let (_file, handle) = register(b"abcd");
        let buffer = upload(b"0123");
        let stream = stream();
        cu!(cuMemcpyDtoDAsync_v2(allocate(4), buffer, 4, stream));
        if !wrong {
            cu!(cuStreamSynchronize(stream));
        }
        assert_eq!(cufile!(cuFileRead(handle, buffer, 4, 0, 0)), 4);
    });
}

#[test]
fn a_read_past_the_registered_buffer_is_caught() {
    twins("past the registered buffer", |wrong| {
        let (_file, handle) = register(b"abcd");
        let buffer = allocate(8);
        assert_eq!(cufile!(cuFileBufRegister(buffer, 4, 0)), 0);
        assert_eq!(cufile!(cuFileRead(handle, buffer, 4, 0, wrong)), 4);
    });
}

#[test]
fn reads_can_be_made_short_or_to_fail() {
    passes(|| {
        let (_file, handle) = register(b"abcd");
        let buffer = allocate(4);
        for (code, expected) in [(0, 2), (5030, -5030), (libc::EIO, -1)] {
            fail("cuFileRead", code, 0, 1);
            assert_eq!(cufile!(cuFileRead(handle, buffer, 4, 0, 0)), expected);
        }
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EIO));
    });
}

#[test]
fn without_the_direct_path_the_driver_opens_only_in_compatibility_mode() {
    passes(|| {
        set("gds", 0);
        for (allowed, expected) in [(false, 5001), (true, 0)] {
            assert_eq!(cufile!(cuFileSetParameterBool(1, allowed)), 0);
            assert_eq!(cufile!(cuFileDriverOpen()), expected);
        }
        assert_eq!(cufile!(cuFileSetParameterBool(1, false)), 5026);
    });
}

#[test]
fn only_aligned_reads_into_registered_memory_count_as_direct() {
    passes(|| {
        // The system's temporary folder may be in memory, where O_DIRECT is refused.
        let file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut handle = 0;
        file.set_len(8192).unwrap();
        // SAFETY: the descriptor is open.
        assert_eq!(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, libc::O_DIRECT) }, 0);
        let descriptor = [1, file.as_raw_fd() as u64, 0];
        let buffer = allocate(1 << 20);
        assert_eq!(cufile!(cuFileHandleRegister(&raw mut handle, descriptor.as_ptr())), 0);
        assert_eq!(cufile!(cuFileRead(handle, buffer, 4096, 0, 0)), 4096);
        assert_eq!(cufile!(cuFileBufRegister(buffer, 1 << 20, 0)), 0);
        assert_eq!(cufile!(cuFileRead(handle, buffer, 4096, 1, 0)), 4096);
        assert_eq!(cufile!(cuFileRead(handle, buffer, 4096, 4096, 8192)), 4096);
        assert_eq!([get("cufile_direct_bytes"), get("cufile_bounced_bytes")], [4096, 8192]);
    });
}
