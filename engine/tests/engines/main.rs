//! Whole engines, with their threads and actors, over the mock transport and links in memory.

mod absence;
mod ahead;
mod copies;
mod drops;
mod events;
mod faults;
mod fences;
mod fingerprints;
mod handoff;
mod holds;
mod layers;
mod operating;
mod overlaps;
mod plans;
mod rig;
mod simulation;
mod spans;
mod supervision;
mod timing;
mod trust;
