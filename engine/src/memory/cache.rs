//! A layout together with the memory that it describes.

use std::sync::Arc;

use super::Region;
use crate::layout::Layout;

/// One rank's KV cache: regions, and a layout that is known to fit them. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Cache {
    layout: Arc<Layout>,
    regions: Arc<[Region]>,
}

impl Cache {
    /// Checks `layout` against `regions`, which its parts name by index.
    ///
    /// # Errors
    /// Names the part that is malformed or does not fit, or two parts of one group that share
    /// bytes.
    pub fn new(layout: Layout, regions: Vec<Region>) -> Result<Self, crate::error::Error> {
        layout.check(&Region::lens(&regions))?;
        layout.check_apart(&regions.iter().map(Region::address).collect::<Vec<_>>())?;
        Ok(Self { layout: Arc::new(layout), regions: regions.into() })
    }

    /// How the cache lies in its regions.
    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    /// Its memory.
    pub fn regions(&self) -> &[Region] {
        &self.regions
    }
}
