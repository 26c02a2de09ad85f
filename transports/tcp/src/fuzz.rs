//! What the fuzzer feeds.

use std::sync::{Arc, LazyLock};

use kvferry_engine::memory::Region;

use crate::cipher::{Cipher, Keys, StreamSecret};
use crate::greeting::{self, Admission, Terms, Wishes};
use crate::payload::{End, Memory, Payload};
use crate::records::{ConsumerEnd, Cut, ProducerEnd, Spares};
use crate::vectored::{gather, scatter};
use crate::wire::{Hello, LENGTH_BYTES, Request, Status, Welcome};

const REGION_BYTES: usize = 1024;

/// Gives any bytes to each parser of a peer's input. It panics only on a fault of kvferry's.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    static REGIONS: LazyLock<[Region; 2]> =
        LazyLock::new(|| [(); 2].map(|()| Region::allocate(REGION_BYTES as u64).expect("memory")));
    let _ = greeting::decode::<Hello, Wishes>(bytes);
    if let Some((Welcome { tokens, .. }, Terms { encryption, .. })) = greeting::decode(bytes) {
        Admission::of_each(tokens, encryption);
    }
    forge_records(bytes);
    seal_as_request(bytes);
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

        // A record may end anywhere in a run.
        let (skip, mut text) = (payload.transfer().bytes() / 3, [0; 100]);
        gather(&payload, skip, &mut text);
        scatter(&text, &payload, skip);
    }
}

fn keys(bytes: &[u8]) -> Keys {
    let cipher = [Cipher::Aes256Gcm, Cipher::ChaCha20Poly1305][bytes.len() % 2];
    StreamSecret([0; 32]).into_keys(cipher)
}

/// Neither end takes anything from one who lacks the keys.
fn forge_records(mut bytes: &[u8]) {
    let request = ProducerEnd::new(keys(bytes)).take_request(&mut bytes.to_vec());
    assert!(!matches!(request, Ok(Some(_))), "a forged request was taken");

    let (mut consumer, mut spares) = (ConsumerEnd::new(keys(bytes)), Spares::default());
    let cut = Cut::next(bytes.first().map_or(0, |len| u64::from(*len)));
    let land = |_: &[u8]| panic!("a forged answer landed");
    while consumer.receive(&mut bytes, &mut spares, cut, |_| {}, land).is_ok() {}
}

/// One who has the keys can ask for no more than on a plain stream, however the records arrive.
fn seal_as_request(bytes: &[u8]) {
    let Some((length, body)) = bytes.split_first_chunk::<LENGTH_BYTES>() else { return };
    let frame = &bytes[..LENGTH_BYTES + body.len().min(u32::from_le_bytes(*length) as usize)];
    let (mut sealed, mut received) = (Vec::new(), Vec::new());
    ConsumerEnd::new(keys(bytes)).seal_request(frame, &mut sealed);
    let mut producer = ProducerEnd::new(keys(bytes));
    let taken = sealed.chunks(1 + bytes.len() % 23).find_map(|piece| {
        received.extend(piece);
        producer.take_request(&mut received).transpose()
    });
    let [taken, plain] = [taken, Request::take(&mut frame.to_vec()).transpose()]
        .map(|it| it?.ok().map(|request| (request.grant, request.transfer)));
    assert_eq!(taken, plain);
}

#[cfg(test)]
mod tests {
    use kvferry_engine::testing::conformance::contiguous;
    use kvferry_engine::transport::GrantId;

    use super::*;

    #[test]
    fn mutated_requests_are_taken_alike_from_plain_and_encrypted_streams() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let transfer = contiguous(rng.u64(..500), 0, rng.u64(1..500));
            let mut frame = Request::encode(GrantId(1), &transfer).unwrap();
            let at = rng.usize(..frame.len());
            frame[at] ^= rng.u8(..4);
            fuzz(&frame);
        }
    }
}
