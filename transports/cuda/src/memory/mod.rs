//! Owners of memory that the driver knows. Dropping one leaves the freeing to the janitor.

mod mapped;
mod ordinary;
mod pinned;

pub use mapped::HandleKind;
pub(crate) use mapped::{AddressRange, Physical};
pub(crate) use ordinary::{Allocation, allocation_at};
pub(crate) use pinned::Pins;
