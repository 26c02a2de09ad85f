//! What a peer's release can do beyond its wire version.

/// The features that a peer announced when its link opened. A message that needs an answer goes
/// only to a peer that has announced its feature. One of wire version 1 has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(pub(crate) u64);

impl Features {
    /// Staging can be asked whether it packs small pieces.
    pub const PACKING: Self = Self(1);
    /// It sends its holds' fingerprints, and compares those that it is sent.
    pub const FINGERPRINTS: Self = Self(2);
    /// It can be told to drain, or to end a hold.
    pub const COMMANDS: Self = Self(4);
    /// It can be asked for the ticket of a key.
    pub const KEYS: Self = Self(8);
    /// It passes questions on to its host.
    pub const CALLS: Self = Self(16);
    /// Staging speaks for any cache, and so can serve host memory from slots, or pack its pieces.
    pub const HOST_PACKING: Self = Self(32);
    /// `verbs` lists its ports, and joins any of them to any of the consumer's.
    pub const VERBS_PORTS: Self = Self(64);

    /// Those of this release.
    pub const ALL: Self = Self(
        Self::PACKING.0
            | Self::FINGERPRINTS.0
            | Self::COMMANDS.0
            | Self::KEYS.0
            | Self::CALLS.0
            | Self::HOST_PACKING.0
            | Self::VERBS_PORTS.0,
    );

    /// Whether it has all of `others`.
    pub fn contains(self, others: Self) -> bool {
        self.0 & others.0 == others.0
    }
}
