//! What passes between a host and its engine.

mod event;
mod fingerprint;
mod growth;
mod meeting;
mod pass;
mod request;
mod status;

pub use event::{Event, ReleaseCause};
pub use fingerprint::Fingerprint;
pub use growth::{Advance, Whole};
pub use meeting::Meeting;
pub(crate) use meeting::{Party, Venue};
pub(crate) use pass::Pass;
pub use request::{Claim, Offer, Pull, Role};
pub use status::{
    HoldStatus, Inspection, PeerStatus, PullStatus, RankReport, Status, TransportReport,
};
