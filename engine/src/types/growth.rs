//! What a host says of an offer that it made before the KV existed.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::layout::BlockId;
use crate::memory::DeviceEvent;

/// A step in the computing of a growing offer, for [`Engine::advance`](crate::Engine::advance).
#[derive(Clone, Debug)]
pub struct Advance {
    pub(crate) tokens: u32,
    pub(crate) blocks: Vec<Vec<BlockId>>,
    pub(crate) layers: Option<BTreeSet<String>>,
    pub(crate) after: Option<Arc<dyn DeviceEvent>>,
}

impl Advance {
    /// The first `tokens` tokens are final, and lie in these tables: one per cache group, from
    /// token 0 on. Those of window and state groups are not looked at. Give no tables at all if an
    /// earlier advance had them, as for the later layers of a step; the call is then as quick for any length.
    pub fn new(tokens: u32, blocks: Vec<Vec<BlockId>>) -> Self {
        Self { tokens, blocks, layers: None, after: None }
    }

    /// Only the [parts](crate::layout::Part) of these names have come so far.
    #[must_use]
    pub fn layers(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { layers: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// They are final only once `event` has completed.
    #[must_use]
    pub fn after(self, event: Arc<dyn DeviceEvent>) -> Self {
        Self { after: Some(event), ..self }
    }
}

/// The end of a growing offer, for [`Engine::complete`](crate::Engine::complete).
#[derive(Clone, Debug)]
pub struct Whole {
    pub(crate) blocks: Vec<Vec<BlockId>>,
    pub(crate) attachment: Option<Arc<[u8]>>,
    pub(crate) after: Option<Arc<dyn DeviceEvent>>,
}

impl Whole {
    /// All the offer's tokens lie in these tables, one per cache group.
    pub fn new(blocks: Vec<Vec<BlockId>>) -> Self {
        Self { blocks, attachment: None, after: None }
    }

    /// As [`Offer::attach`](crate::Offer::attach).
    #[must_use]
    pub fn attach(self, bytes: impl Into<Arc<[u8]>>) -> Self {
        Self { attachment: Some(bytes.into()), ..self }
    }

    /// As [`Offer::after`](crate::Offer::after).
    #[must_use]
    pub fn after(self, event: Arc<dyn DeviceEvent>) -> Self {
        Self { after: Some(event), ..self }
    }
}
