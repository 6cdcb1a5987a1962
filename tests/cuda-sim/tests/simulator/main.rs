//! The simulator catches small wrong programs, and passes their corrected twins.

#![cfg(target_os = "linux")]

#[macro_use]
mod rig;

mod bindings;
mod cufile;
mod cycles;
mod driver;
mod instructions;
mod kernels;
mod nvcomp;
mod streams;
