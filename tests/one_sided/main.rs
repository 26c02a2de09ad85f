//! Whole handoffs over the real verbs and UCX. The `verbs` and `ucx` suites run each module with
//! the surroundings that it needs.

#[allow(dead_code, reason = "it serves the tests of the command, which use all of it")]
#[path = "../cli/command.rs"]
mod command;
mod handoffs;
mod rig;
mod ucx;
mod verbs;

/// The body of a producer's process, which other tests start.
#[test]
#[ignore = "it is not a test"]
fn producer() {
    rig::Remote::play();
}
