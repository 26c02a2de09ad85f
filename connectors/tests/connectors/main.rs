//! The connectors, driven as a host drives them.

mod back;
mod batches;
mod chunks;
mod config;
mod conformance;
mod disk;
mod disk_faults;
mod disk_in_place;
mod events;
mod fingerprints;
mod multi;
mod offload;
mod once;
mod peers;
mod push;
mod rebuilt;
mod scripted;
mod simulation;
mod single_group;
mod slices;
mod stats;
mod store_events;
mod support;
mod tiers;
mod transfer;
