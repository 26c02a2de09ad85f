//! KV connectors for serving engines: transfer, offload and their composer.
//!
//! A host builds one [`Connector`] in each process, by hand or from a [`StackConfig`]. Its
//! scheduler starts the [`SchedulerSide`], each rank starts a [`WorkerSide`], and the host carries
//! [`Message`]s between them with each step.

mod config;
mod connector;
mod door;
mod instance;
mod multi;
mod offload;
mod registry;
mod request;
mod single_group;
mod stats;
mod step;
#[cfg(feature = "testing")]
pub mod testing;
mod tier;
mod transfer;

pub use config::{Bidirectional, ConnectorConfig, StackConfig};
pub use connector::{Connector, SchedulerSide, WorkerSide};
pub use instance::{GroupShape, Instance};
pub use multi::MultiConnector;
#[doc(hidden)]
pub use offload::disk::{Access, Script};
pub use offload::disk::{Contents, Damage, StoreFolder, StoredModel};
pub use offload::{DiskConfig, KeyedStore, OffloadConnector};
pub use registry::{BuildContext, ConnectorRegistry};
pub use request::{
    Allocation, Arrival, Blocks, Finish, Finished, Params, PinChange, Place, Progress, Request,
    RequestId, Snapshot, Source, Supply,
};
pub use single_group::{SingleGroup, SingleGroupConnector, SingleGroupScheduler};
pub use stats::{Stat, StatKind, metric};
pub use step::{Completion, Message, Outcome, Output, Tally};
pub use tier::{StoreEvent, Tier};
pub use transfer::{
    Lookup, REMOTE_DECODE_KEY, REMOTE_PREFILL_KEY, Resolver, TICKET_KEY, TransferConnector,
    TransferMode, TransferRole,
};
