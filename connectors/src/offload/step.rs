//! What the host carries between the scheduler side and its ranks.

use std::net::SocketAddr;

use kvferry_engine::Error;
use kvferry_engine::layout::{BlockId, Layout};
use serde::{Deserialize, Serialize};

use super::slabs::Slot;
use crate::RequestId;

/// One block to copy to or from the store.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Move {
    pub group: usize,
    pub block: BlockId,
    pub slot: Slot,
}

pub(super) type SaveId = u64;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Step {
    /// As its orders name it; 0 if it gives none.
    pub scheduler: u128,
    pub loads: Vec<(RequestId, Result<Vec<Move>, Error>)>,
    pub saves: Vec<Save>,
    /// Earlier saves out of blocks that this step may overwrite.
    pub barriers: Vec<SaveId>,
    /// Requests whose blocks are held until their saves have ended.
    pub finished: Vec<RequestId>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Save {
    pub id: SaveId,
    pub request: RequestId,
    pub moves: Vec<Move>,
    /// Whether the blocks go while the request runs, so that a barrier may soon wait for them.
    pub fleeting: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Report {
    pub registration: Option<Registration>,
    /// Saves that have ended, and whether they succeeded.
    pub saves: Vec<(SaveId, bool)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Registration {
    pub rank: u32,
    /// How a slot of each group holds its block.
    pub slots: Layout,
    pub block_bytes: Vec<u64>,
    /// Drawn when the rank starts. It takes only orders that have this.
    pub password: u128,
    /// Where it takes orders, if the store has a tier below host memory or shares its blocks.
    pub desk: Option<SocketAddr>,
}
