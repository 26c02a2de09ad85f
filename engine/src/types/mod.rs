//! What passes between a host and its engine.

mod event;
mod fingerprint;
mod request;
mod status;

pub use event::{Event, ReleaseCause};
pub use fingerprint::Fingerprint;
pub use request::{Claim, Offer, Pull, Role};
pub use status::{
    HoldStatus, Inspection, PeerStatus, PullStatus, RankReport, Status, TransportReport,
};
