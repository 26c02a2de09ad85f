//! The four supervised actors. They share one thread, so a message between them costs no wake-up.

mod enquiries;
mod expiry_reaper;
mod notification_ledger;
mod plan_cache;
mod region_registry;
mod supervision;

pub(crate) use enquiries::Enquiries;
pub(crate) use expiry_reaper::ExpiryReaper;
pub(crate) use notification_ledger::{Bulletin, LedgerHandles, LedgerInput, NotificationLedger};
pub(crate) use plan_cache::{CacheHandles, PlanCaches};
pub(crate) use region_registry::{RegionRegistry, RegistryHandles, RegistryInput, Tenancy};
pub(crate) use supervision::Mailbox;

/// Where an actor sends an answer. It can be cloned, as every effect must.
pub(crate) type ReplyTo<T> = tokio::sync::mpsc::UnboundedSender<T>;
