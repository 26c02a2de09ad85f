//! Whole engines, with their threads and actors, over the mock transport and links in memory.

mod ahead;
mod copies;
mod drops;
mod events;
mod faults;
mod fences;
mod handoff;
mod holds;
mod layers;
mod overlaps;
mod plans;
mod rig;
mod simulation;
mod spans;
mod supervision;
mod timing;
mod trust;
