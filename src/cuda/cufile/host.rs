//! Looks for signs of GPUDirect Storage on this machine, and for setups in which opening cuFile does harm.

use std::{env, ffi::c_int, path::Path};

use crate::error::{Result, bail};

/// The kernel module's folder, which a container sees on a host that has loaded it.
const MODULE_FOLDER: &str = "/proc/driver/nvidia-fs";
/// The module's first device node, which a container has only if it was given it.
const DEVICE_NODE: &str = "/dev/nvidia-fs0";

/// NVIDIA numbers version 1.14 as 1140. A library that reports at least this number is not NVIDIA's, and lacks its
/// faults.
const BEYOND_EVERY_RELEASE: c_int = 100_000;

fn exists(path: &str) -> bool {
    Path::new(path).exists()
}

/// See [`super::CuFile::check_likely_direct`].
pub fn check_likely_direct() -> Result<()> {
    check_device_node()?;
    // PCI peer-to-peer needs no kernel module, and is off unless it is asked for.
    let peer_to_peer = env::var("CUFILE_USE_PCIP2PDMA").is_ok_and(|value| value.eq_ignore_ascii_case("true"));
    if !peer_to_peer && !exists(MODULE_FOLDER) {
        bail!(Device, "the nvidia-fs kernel module is not loaded, and CUFILE_USE_PCIP2PDMA is not true");
    }
    Ok(())
}

/// Fails where cuFile of this version would close a descriptor of the program's, or never return.
pub fn check_safe_to_open(version: c_int) -> Result<()> {
    check_device_node()?;
    if version < BEYOND_EVERY_RELEASE && !exists("/proc/modules") {
        bail!(Device, "there is no /proc/modules, without which cuFile never finishes opening");
    }
    Ok(())
}

fn check_device_node() -> Result<()> {
    if exists(MODULE_FOLDER) && !exists(DEVICE_NODE) {
        bail!(
            Device,
            "the nvidia-fs kernel module is loaded but there is no {DEVICE_NODE}, and cuFile would then close standard \
             input; give the container the /dev/nvidia-fs* devices"
        );
    }
    Ok(())
}
