//! Regions that do not coincide with the allocations under them.

use kvferry_cuda::CudaIpc;
use kvferry_engine::memory::Region;
use kvferry_engine::testing::conformance::{Pair, Side, Subject};
use kvferry_engine::transfer::{Batch, Ends, Location, Shape, Transfer};

use super::{device, second_process};
use crate::noise;
use crate::second_process::Kind;

const MIB: u64 = 1 << 20;

/// Reads regions that lie at these offsets and lengths in one allocation of a second process.
fn check_slices(kind: Kind, slices: &[(u64, u64)]) {
    let (peer, device) = (second_process(), device());
    let bytes = slices.iter().map(|(offset, len)| offset + len).max().unwrap();
    let whole = peer.allocate(kind, bytes);
    whole.write(0, &noise(1, bytes)).unwrap();
    let regions = slices.iter().map(|(offset, len)| peer.slice(&whole, *offset, *len)).collect();
    let subject = Subject::new(CudaIpc).allocator(move |bytes| device.allocate(bytes).unwrap());
    subject.run(async {
        let producer = Side::over(&peer.subject(kind), regions);
        let lens = Region::lens(&producer.regions);
        let consumer = Side::start(&subject, &lens, 2);
        let pair = Pair { link: consumer.connect(&producer).await, producer, consumer };
        let all_of = |(region, len): (u32, &u64)| {
            let start = Location { region, offset: 0 };
            let (bases, pages) =
                (vec![Ends { source: start, target: start }], vec![Ends::default()]);
            Batch { bases, pages, shape: Shape::contiguous(*len) }
        };
        let transfer = Transfer { batches: (0..).zip(&lens).map(all_of).collect() };
        pair.read_and_check(&transfer, "every region, whole").await;
        pair.close().await;
    });
}

/// Mooncake#1622.
#[test]
fn tensors_inside_one_allocation_each_have_their_own_bytes() {
    let tensors = [(512, 64), (1024, 16 << 10), (20 << 10, 512 << 10), (MIB, 4 * MIB)];
    check_slices(Kind::Ordinary, &tensors);
    check_slices(Kind::Descriptor, &tensors);
}

#[test]
fn regions_may_span_physical_allocations_and_leave_others_out() {
    check_slices(Kind::Descriptor, &[(11 * MIB + 7, 100), (3 * MIB, 4 * MIB + 1)]);
}
