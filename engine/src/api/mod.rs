//! What a host sees.

mod builder;
mod engine;
mod event;
mod request;
mod status;

pub use builder::EngineBuilder;
pub use engine::Engine;
pub use event::{Event, ReleaseCause};
pub use request::{Claim, Offer, Pull, Role};
pub use status::{
    HoldStatus, Inspection, PeerStatus, PullStatus, RankReport, Status, TransportReport,
};
