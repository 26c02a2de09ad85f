//! Other instances' stores as a tier, and this one's as theirs.
//!
//! An instance asks all its peers how far they could take a prompt, and then the best for an
//! ordinary offer of those blocks, which its ranks pull into their host memory.

mod answer;
mod ask;
mod directory;
mod protocol;
mod quota;

pub(super) use answer::answer;
pub(super) use ask::{have_more, load};
pub(super) use directory::Directory;
pub(super) use protocol::{decode, encode};
