//! The conformance suite, on device memory that is staged at both ends.

use kvferry_engine::config::{ByteSize, StagingConfig};
use kvferry_engine::testing::conformance::{Pair, Side, Subject, contiguous};
use kvferry_engine::transport::TransportFactory;

use crate::{PATIENCE, new_gpu};

fn staged(transport: impl TransportFactory + 'static) -> Subject {
    let mut staging = StagingConfig::default();
    (staging.slot_size, staging.reclaim_after) = (ByteSize(128 << 10), PATIENCE);
    Subject::new(staging.wrap(transport)).large_bytes(2 << 20)
}

fn on_gpu(transport: impl TransportFactory + 'static) -> Subject {
    let (_, device) = new_gpu();
    staged(transport).allocator(move |bytes| device.allocate(bytes).unwrap())
}

mod tcp {
    kvferry_engine::conformance!(super::on_gpu(kvferry_tcp::Tcp));
}

mod shm {
    kvferry_engine::conformance!(super::on_gpu(kvferry_shm::Shm));
}

#[test]
fn the_path_says_which_ends_are_staged() {
    let (host, gpu) = (staged(kvferry_tcp::Tcp), on_gpu(kvferry_tcp::Tcp));
    for (from, to, expected) in [
        (&host, &host, None),
        (&gpu, &host, Some("staged at the producer")),
        (&host, &gpu, Some("staged at the consumer")),
        (&gpu, &gpu, Some("staged at both ends")),
        (&gpu.clone().encrypted(), &gpu, Some("encrypted, staged at both ends")),
        (&gpu, &host.clone().encrypted(), Some("encrypted, staged at the producer")),
    ] {
        host.run(async {
            let (producer, consumer) = (Side::start(from, &[100], 1), Side::start(to, &[100], 2));
            let pair = Pair { link: consumer.connect(&producer).await, producer, consumer };
            assert_eq!(pair.link.connection.path().as_deref(), expected);
            pair.read_and_check(&contiguous(3, 5, 90), "one run").await;
            pair.close().await;
        });
    }
}
