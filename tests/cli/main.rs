//! Drives the real `kvferry` executable.

mod command;
mod plan;
