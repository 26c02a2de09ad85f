//! A producer's permission to read one hold, as a serving transport sees it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Board, Features, TransportError};
use crate::transfer::Transfer;

/// Names a grant within its producer rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GrantId(pub u64);

/// The grants that are open to one consumer. Any thread may ask.
pub trait Grants: Send + Sync {
    /// The grant, while it is open.
    fn get(&self, id: GrantId) -> Option<Arc<dyn Grant>>;

    /// Where a process on this host can see them for itself.
    #[doc(hidden)]
    fn board(&self) -> Option<&Board> {
        None
    }

    /// What the consumer's release can do.
    fn features(&self) -> Features {
        Features::ALL
    }
}

/// Permission to read the blocks of one hold.
pub trait Grant: Send + Sync {
    /// Checks a peer's transfer: every byte that it reads is in bounds and belongs to the hold.
    /// Its targets are not looked at.
    ///
    /// # Errors
    /// Says which byte is not held.
    fn check(&self, transfer: &Transfer) -> Result<(), TransportError>;

    /// Runs `copy` if the grant is open, and succeeds if it still is afterwards. The end of a hold
    /// waits for it, so it must be brief and never wait for a peer.
    ///
    /// # Errors
    /// [`TransportError::GrantEnded`]; whatever was copied must then not be reported as read.
    fn while_live(&self, copy: &mut dyn FnMut()) -> Result<(), TransportError>;
}
