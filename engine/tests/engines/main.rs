//! Whole engines, with their threads and actors, over the mock transport and links in memory.

mod handoff;
mod rig;
