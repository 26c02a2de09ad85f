//! The four supervised actors. They share one thread, so a message between them costs no wake-up.

mod expiry_reaper;
mod notification_ledger;
mod plan_cache;
mod region_registry;
mod supervision;

pub(crate) use expiry_reaper::ExpiryReaper;
pub(crate) use notification_ledger::{LedgerInput, NotificationLedger};
pub(crate) use plan_cache::{PlanCaches, ProducerId};
pub(crate) use region_registry::{RegionRegistry, RegistryInput, Tenancy};
pub(crate) use supervision::Mailbox;

/// Where an actor sends an answer. It can be cloned, as every input must.
pub(crate) type ReplyTo<T> = tokio::sync::mpsc::UnboundedSender<T>;
