//! Refuses to build with PTX that is older than the CUDA sources beside it.

use std::{fs, io, path::PathBuf};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    let mut files: Vec<PathBuf> = fs::read_dir("kernels")?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
    files.sort();
    let is = |path: &PathBuf, extension: &str| path.extension().is_some_and(|found| found == extension);

    // FNV-1a, as scripts/build-ptx computes it.
    let mut fingerprint: u64 = 0xcbf2_9ce4_8422_2325;
    for source in files.iter().filter(|path| is(path, "cu") || is(path, "cuh")) {
        for byte in fs::read(source)?.into_iter().filter(|&byte| byte != b'\r') {
            fingerprint = (fingerprint ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
    }

    for ptx in files.iter().filter(|path| is(path, "cu")).map(|source| source.with_extension("ptx")) {
        let text = fs::read_to_string(&ptx).unwrap_or_default();
        if !text.lines().next().is_some_and(|heading| heading.ends_with(&format!("{fingerprint:016x}"))) {
            println!("cargo::error={} is stale against its sources: run scripts/build-ptx", ptx.display());
        }
    }
    Ok(())
}
