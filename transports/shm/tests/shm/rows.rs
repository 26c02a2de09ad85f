//! Short runs that are read across their gaps.

use kvferry_engine::testing::conformance::{Pair, Subject, contiguous};
use kvferry_engine::transfer::{Axis, Ends};
use kvferry_shm::Shm;

#[test]
fn rows_that_just_fit_the_buffer_and_longer_ones_land_whole() {
    let subject = Subject::new(Shm);
    subject.run(async {
        let pair = Pair::start(&subject, &[4 << 20]).await;
        for (source, count) in [(4096, 63), (4096, 64), (4096, 300), (4097, 63), (0, 900), (3, 900)]
        {
            let mut transfer = contiguous(0, 0, 8);
            transfer.batches[0].shape.inner = Axis { count, stride: Ends { source, target: 9 } };
            transfer.batches[0].pages = (0..3)
                .map(|n| Ends { source: n * (source * count + 40), target: n * 9000 })
                .collect();
            pair.read_and_check(&transfer, &format!("{count} runs, {source} apart")).await;
        }
        pair.close().await;
    });
}
