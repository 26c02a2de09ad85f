//! Each of the stand-in's rules says no, to raw driver calls and between real processes.
#![allow(unsafe_code)]

#[macro_use]
mod raw;

mod calls;
mod capture;
mod child;
mod devices;
mod kernel;
mod launches;
mod legacy_ipc;
mod memory;
mod script;
mod shared_virtual_memory;
mod virtual_memory;
