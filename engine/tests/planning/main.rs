//! Layouts and plans, checked against an oracle that shares no code with the planner.

mod allocations;
mod elastic;
mod engines;
mod fixture;
mod geometry;
mod held;
mod oracle;
mod packing;
mod positions;
mod random;
mod refusals;
mod runs;
mod scale;
mod slices;
mod validation;
