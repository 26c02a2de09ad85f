//! Staging's protocol, as it was recorded. It has no version, so later releases must read and write
//! exactly this, and can only add requests at the end.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::packing::{End, packed};
use super::protocol::{Request, Terms, decode, encode};
use crate::memory::Region;
use crate::transfer::{Axis, Batch, Ends, Location, Shape, Transfer};
use crate::transport::GrantId;

#[track_caller]
fn is_recorded_as<T: Serialize + DeserializeOwned>(message: T, recording: &[u8]) {
    assert_eq!(encode(&message).unwrap(), recording);
    assert_eq!(encode(&decode::<T>(recording).unwrap()).unwrap(), recording);
}

fn chunk() -> Transfer {
    let at = |region, offset| Location { region, offset };
    let axis = |count, source, target| Axis { count, stride: Ends { source, target } };
    let bases = [1, 2].map(|n| Ends { source: at(n, 3), target: at(n + 3, 6) }).into();
    let pages = vec![Ends { source: 300, target: 7 }, Ends { source: 8, target: 90 }];
    let shape = Shape { outer: axis(2, 40, 41), inner: axis(3, 10, 11), run_bytes: 5 };
    Transfer { batches: vec![Batch { bases, pages, shape }] }
}

#[test]
fn every_request_has_its_recorded_encoding() {
    is_recorded_as(Request::Describe, &[0]);
    is_recorded_as(Request::Inner(vec![7, 200]), &[1, 2, 7, 200]);
    is_recorded_as(
        Request::Gather { loan: GrantId(9), grant: GrantId(130), chunk: chunk() },
        &[2, 9, 130, 1, 1, 2, 1, 3, 4, 6, 2, 3, 5, 6, 2, 172, 2, 7, 8, 90, 2, 40, 41, 3, 10, 11, 5],
    );
    is_recorded_as(Request::Free { loan: GrantId(9) }, &[3, 9]);
    is_recorded_as(Request::Packs, &[4]);
    is_recorded_as(Request::Packed(vec![0]), &[5, 1, 0]);
}

#[test]
fn every_answer_has_its_recorded_encoding() {
    let memory = Region::allocate(8192).unwrap().info();
    let terms = Terms { memory, slot_bytes: 4096, window_chunks: 2 };
    is_recorded_as(Some(terms), &[1, 128, 64, 0, 0, 128, 32, 2]);
    is_recorded_as(None::<Terms>, &[0]);
    is_recorded_as(4096_u64, &[128, 32]);
    is_recorded_as(true, &[1]);
}

#[test]
fn a_chunk_lies_in_a_slot_in_the_order_of_its_runs() {
    let packed = packed(&chunk(), End::Target, 1000);
    let targets: Vec<_> = packed.runs().map(|run| (run.target.region, run.target.offset)).collect();
    assert_eq!(targets, (0..24).map(|run| (0, 1000 + 5 * run)).collect::<Vec<_>>());
    let sources: Vec<_> = packed.runs().map(|run| run.source.offset).take(7).collect();
    assert_eq!(sources, [303, 313, 323, 343, 353, 363, 11]);
}
