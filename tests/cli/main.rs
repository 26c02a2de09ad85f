//! Drives the real `kvferry` executable.

mod bench;
mod command;
mod config;
mod doctor;
mod fingerprint;
mod operating;
mod plan;
mod processes;
mod replay;
mod status;
mod store;
