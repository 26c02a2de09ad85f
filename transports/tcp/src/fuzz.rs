//! What the fuzzer feeds.

use std::sync::{Arc, LazyLock};

use kvferry_engine::memory::Region;

use crate::payload::{End, Memory, Payload};
use crate::wire::{Hello, Request, Status, Welcome};

const REGION_BYTES: usize = 1024;

/// Gives any bytes to each parser of a peer's input. It panics only on a fault of kvferry's.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    static REGIONS: LazyLock<[Region; 2]> =
        LazyLock::new(|| [(); 2].map(|()| Region::allocate(REGION_BYTES as u64).expect("memory")));
    let _ = (postcard::from_bytes::<Hello>(bytes), postcard::from_bytes::<Welcome>(bytes));
    let _ = bytes.first().copied().map(Status::decode);

    let (memory, mut received) = (Memory::new(&*REGIONS).expect("host memory"), bytes.to_vec());
    while let Ok(Some(Request { transfer, .. })) = Request::take(&mut received) {
        let mut left = transfer.bytes();
        let Ok(payload) = Payload::new(Arc::clone(&memory), transfer, End::Source) else {
            continue;
        };
        payload.walk(0, |row| {
            for start in row.starts() {
                let offsets =
                    REGIONS.iter().filter_map(|it| start.checked_sub(it.address() as usize));
                assert!(offsets.min().is_some_and(|offset| offset + row.len <= REGION_BYTES));
                left -= row.len as u64;
            }
            true
        });
        assert_eq!(left, 0);
    }
}
