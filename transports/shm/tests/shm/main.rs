//! The same-host transport, within this process and between real ones.

mod child;
mod elastic;
mod packing;
mod processes;
mod rows;

use kvferry_engine::config::StagingConfig;
use kvferry_engine::memory::Region;
use kvferry_engine::testing::conformance::Subject;
use kvferry_shm::Shm;

fn shared_memory() -> Subject {
    Subject::new(Shm).allocator(|bytes| Region::allocate_shared(bytes).unwrap())
}

mod callers_memory {
    use super::*;

    kvferry_engine::conformance!(Subject::new(Shm));
}

mod mapped_memory {
    kvferry_engine::conformance!(super::shared_memory().large_bytes(16 << 20));
}

mod with_packing {
    use super::*;

    kvferry_engine::conformance!(Subject::new(StagingConfig::default().wrap(Shm)));
}
