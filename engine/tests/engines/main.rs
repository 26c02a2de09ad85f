//! Whole engines, with their threads and actors, over the mock transport and links in memory.

mod absence;
mod copies;
mod drops;
mod encryption;
mod events;
mod faults;
mod fences;
mod fingerprints;
mod growth;
mod handoff;
mod holds;
mod keys;
mod layers;
mod lockstep;
mod operating;
mod overlaps;
mod passes;
mod plans;
mod rig;
mod simulation;
mod spans;
mod supervision;
mod timing;
mod trust;
