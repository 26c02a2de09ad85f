//! kvferry between real processes.
//!
//! Each engine runs in a [`host`] process, which takes orders on its standard input and checks every
//! byte and every ending that passes through it. The caller plays the router: it starts an
//! [`Instance`] for each side, carries one [`Handoff`] or endless traffic between them, and
//! meanwhile kills, stops or cuts off whom it likes.
//!
//! This is test code. Whatever breaks a promise, or takes longer than [`PATIENCE`], panics.

pub mod figures;
mod handoff;
pub mod host;
mod instance;
mod network;
mod process;
pub mod soak;
pub mod store;
mod traffic;
mod usage;

use std::time::{Duration, Instant};

pub use handoff::{Handoff, Held, Outcome, Pulling, Style};
pub use instance::{Instance, Member, Setup, own_loopback_address};
pub use network::{Network, Site};
pub use process::{Call, Gone, Process};
pub use traffic::{Flow, Tally};
pub use usage::Usage;

/// How long anything may take. It is far above every timeout in use, so that a busy machine passes.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Waits until `holds` does.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "it never came to pass that {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}
