//! The engine as a guest in its host's process: descriptors are the host's, and so is `fork`.

mod descriptors;
mod fork;
mod lobby;

pub use descriptors::{explain, is_shortage, runtime};
pub(crate) use fork::Lineage;
pub use fork::NotInherited;
pub use lobby::{Lobby, Stranger};
