//! What concerns an instance as a whole: what it is, how it is doing, and taking it out of service.

use std::net::SocketAddr;

use crate::api::Engine;
use crate::error::Error;
use crate::layout::Layout;
use crate::peer::Respondent;
use crate::peer::calls::Line;
use crate::runtime::resolve;
use crate::types::{Fingerprint, Inspection, Role, Status};

/// Saying what this instance is.
impl Engine {
    /// Says what computes this instance's KV from now on. Later offers and claims carry it, and a
    /// claim on a hold with another fails. Those that were made before keep the one they had.
    ///
    /// # Errors
    /// The engine is a rank, or has stopped.
    pub fn set_fingerprint(&self, fingerprint: Fingerprint) -> Result<(), Error> {
        self.require(Role::schedules, "have a fingerprint")?;
        *self.runtime.basics.standing.fingerprint.lock() = Some(fingerprint);
        Ok(())
    }

    /// Gives the layouts of this instance's ranks. A later claim that one of them could not pull
    /// whole then fails, while the host can still compute its request. The first claim on a
    /// producer takes one more round trip.
    ///
    /// # Errors
    /// The engine is a rank, or has stopped.
    pub fn check_claims_against(&self, layouts: Vec<Layout>) -> Result<(), Error> {
        self.require(Role::schedules, "check claims")?;
        *self.runtime.basics.standing.readers.lock() = Some(layouts.into());
        Ok(())
    }

    /// While it drains, an instance refuses new offers and serves the holds that it has.
    ///
    /// # Errors
    /// The engine is a rank, or has stopped.
    pub fn set_draining(&self, draining: bool) -> Result<(), Error> {
        self.require(Role::schedules, "drain")?;
        self.runtime.enquiries.set_draining(draining)
    }

    /// Whether it has been told to [drain](Self::set_draining), by its host or by an operator.
    pub fn is_draining(&self) -> bool {
        self.running().is_some_and(|runtime| runtime.basics.standing.is_draining())
    }

    /// Its holds, pulls and peers. Blocks until its actors have answered.
    ///
    /// # Errors
    /// The engine has stopped.
    pub fn status(&self) -> Result<Status, Error> {
        let runtime = self.runtime.clone();
        self.block_on(async move { runtime.enquiries.status().await })
    }
}

/// Operating another instance, given its `HOST:PORT`. Each call blocks until that has answered.
impl Engine {
    /// Shakes hands with the instance, and has it describe itself.
    ///
    /// # Errors
    /// It cannot be reached, or has another secret or wire version.
    pub fn inspect(&self, address: &str) -> Result<Inspection, Error> {
        let (runtime, address) = (self.runtime.clone(), resolve("the address", address)?);
        self.block_on(async move { runtime.planner.inspect(address).await })
    }

    /// Has the instance call [`set_draining`](Self::set_draining), and returns its status then.
    ///
    /// # Errors
    /// As for [`inspect`](Self::inspect); or it is a rank, or of a release that cannot drain.
    pub fn set_draining_at(&self, address: &str, draining: bool) -> Result<Status, Error> {
        let (runtime, address) = (self.runtime.clone(), resolve("the address", address)?);
        self.block_on(async move { runtime.planner.set_draining(address, draining).await })
    }

    /// Has the instance [withdraw](Self::withdraw) its holds for `request`, and returns their number.
    ///
    /// # Errors
    /// As for [`set_draining_at`](Self::set_draining_at).
    pub fn withdraw_at(&self, address: &str, request: &str) -> Result<usize, Error> {
        let (runtime, address) = (self.runtime.clone(), resolve("the address", address)?);
        let request = request.into();
        self.block_on(async move { runtime.planner.withdraw(address, request).await })
    }
}

/// Calls between hosts, by which the offload connector reaches its ranks and its peers.
#[doc(hidden)]
impl Engine {
    /// A line to the desk of the engine at `address`.
    pub fn line(&self, address: SocketAddr) -> Line {
        Line::new(self.runtime.planner.peers.clone(), address)
    }

    /// Where the instance's own processes reach this engine, which is never through a forwarder.
    pub fn inner_address(&self) -> SocketAddr {
        self.runtime.inner_address
    }
}
