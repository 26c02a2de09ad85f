//! Memory whose pages come and go.
#![allow(unsafe_code)]

use kvferry_engine::memory::Region;
use kvferry_engine::testing::conformance::{Side, Subject, contiguous};
use kvferry_engine::transfer::{Axis, Ends};
use kvferry_shm::Shm;

#[test]
fn short_runs_around_a_missing_page_are_read_without_touching_it() {
    // SAFETY: `sysconf` takes an integer.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    let region = Region::allocate(3 * page).unwrap().elastic();
    region.write(page - 1, b"a").unwrap();
    region.write(2 * page, b"b").unwrap();
    let hole = std::ptr::with_exposed_provenance_mut((region.address() + page) as usize);
    // SAFETY: the page belongs to the region, and this test does not touch it again.
    assert_eq!(unsafe { libc::mprotect(hole, page as usize, libc::PROT_NONE) }, 0);

    let subject = Subject::new(Shm);
    subject.run(async {
        let (producer, consumer) =
            (Side::over(&subject, vec![region]), Side::start(&subject, &[2], 1));
        let link = consumer.connect(&producer).await;
        let mut around = contiguous(page - 1, 0, 1);
        around.batches[0].shape.inner =
            Axis { count: 2, stride: Ends { source: page + 1, target: 1 } };
        assert_eq!(link.read(&around).await, Ok(()));
        let mut landed = [0; 2];
        consumer.regions[0].read(0, &mut landed).unwrap();
        assert_eq!(&landed, b"ab");

        let refusal = link.read(&contiguous(page - 1, 0, 2)).await.unwrap_err().to_string();
        assert!(refusal.contains("cannot read the producer's memory"), "{refusal}");
    });
}
