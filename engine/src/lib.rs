//! The core of kvferry: cache layouts, transfer plans, leases and the `Transport` trait.
//!
//! A host starts one [`Engine`] per process of an instance. On the producer it makes an [`Offer`]
//! and gets a [`Ticket`]; on the consumer it turns that into a [`Claim`] and a [`Pull`]. Results
//! come back as [`Event`]s.
//!
//! ```
//! use std::time::Duration;
//!
//! use kvferry_engine::layout::{Group, GroupKind, Layout, Part, Span, Strides, Wanted};
//! use kvferry_engine::memory::{Cache, Region};
//! use kvferry_engine::transport::TransportRegistry;
//! use kvferry_engine::{Digest, Engine, EngineConfig, Event, Offer, Pull, ReleaseCause};
//!
//! // Transports are crates of their own, such as `kvferry-tcp`.
//! let transports = TransportRegistry::default().with(kvferry_mock::Mock::new());
//! let start = |memory: &Region| {
//!     // Eight blocks of four tokens, each of one byte.
//!     let strides = Strides { block: 4, token: 1, ..Strides::default() };
//!     let part = Part::new("layer0", "u8", Span::whole(1), Span::whole(1), strides);
//!     let layout = Layout::new("toy", vec![Group::new(GroupKind::Full, 4, 8, vec![part])]);
//!     let engine = Engine::builder(EngineConfig::default()).transports(transports.clone()).start()?;
//!     engine.register(Cache::new(layout, vec![memory.clone()])?).map(|()| engine)
//! };
//! let (computed, loaded) = (Region::allocate(32)?, Region::allocate(32)?);
//! let (prefill, decode) = (start(&computed)?, start(&loaded)?);
//! let (digest, patience) = (Digest::of(b"the prompt"), Duration::from_secs(60));
//!
//! computed.write(5 * 4, b"ford")?;
//! let ticket = prefill.offer(Offer::new("request", 4, digest, vec![vec![5]]))?;
//!
//! let claim = decode.claim("request", &ticket, digest)?;
//! assert!(matches!(decode.wait(patience), Some(Event::Claimed { .. })));
//! decode.pull(Pull::new(&claim, vec![Wanted::new(0..4, vec![2])]))?;
//! assert!(matches!(decode.wait(patience), Some(Event::Pulled { bytes: 4, .. })));
//!
//! let mut block = [0; 4];
//! loaded.read(2 * 4, &mut block)?;
//! assert_eq!(&block, b"ford");
//! let ending = prefill.wait(patience);
//! assert!(matches!(ending, Some(Event::Released { cause: ReleaseCause::Read, .. })));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod actors;
mod api;
pub mod config;
mod error;
mod ids;
pub mod layout;
mod link;
pub mod memory;
mod message;
mod peer;
pub mod plan;
#[doc(hidden)]
pub mod process;
mod protocol;
mod runtime;
mod shared;
mod staging;
pub mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod ticket;
pub mod transfer;
pub mod transport;
mod types;
mod wire;

pub use api::{Engine, EngineBuilder};
pub use config::EngineConfig;
pub use error::{Error, ErrorKind, Remedy};
pub use ids::{ClaimId, Digest, HoldId, PullId};
#[doc(hidden)]
pub use peer::calls::{Call, Desk, Line};
pub use ticket::Ticket;
pub use types::{
    Advance, Claim, Event, Fingerprint, HoldStatus, Inspection, Meeting, Offer, PeerStatus, Pull,
    PullStatus, RankReport, ReleaseCause, Role, Status, TransportReport, Whole,
};
