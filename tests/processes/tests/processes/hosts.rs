//! The hosts' own check, on which every other test here stands.

use kvferry_processes::host::Page;

use crate::scene::{NEVER, setup};

#[test]
#[should_panic = "consumer has died by itself"]
fn a_host_dies_when_a_pull_brings_other_bytes_than_it_expects() {
    let setup = setup("tcp", NEVER);
    let (producer, consumer) = (setup.start("producer", 1), setup.start("consumer", 1));
    let held = producer.hold(&[0, 1], NEVER).unwrap();
    let [first, Page(block, tag)] = held.copied_to(&[0, 1])[..] else { return };
    let (claim, _) = consumer.claim(&held.ticket).unwrap();
    let _ = consumer.pull(&claim, vec![first, Page(block, !tag)], 0).ended();
}
