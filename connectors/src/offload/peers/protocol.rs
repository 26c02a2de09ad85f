//! What stores ask each other, as postcard encodes it.
//!
//! Releases must understand each other. So variants and fields are only ever added at the end, and
//! a reader ignores what follows the fields that it knows.

use kvferry_engine::{Digest, Error, ErrorKind, Fingerprint, Ticket};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Hashes in a question, which are those of four million tokens in blocks of 16.
pub(super) const MAX_HASHES: usize = 1 << 18;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Question {
    /// How far could you take this? It pins nothing.
    Reach(Wish),
    /// Offer me the next blocks of it.
    Offer(Wish),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Wish {
    /// Drawn when the asking store starts.
    pub asker: u128,
    pub fingerprint: Fingerprint,
    pub hash_tokens: u32,
    pub hashing: String,
    /// From the prompt's first.
    pub hashes: Vec<Digest>,
    /// The asker could go on from here without help.
    pub end: u32,
    /// It has the full-attention groups up to here.
    pub prefix_end: u32,
    /// It can use no token from here on.
    pub limit: u32,
    /// Its hits end at multiples of this.
    pub hit_tokens: u32,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Answer {
    /// Nothing beyond the wish's `end`.
    Nothing,
    /// The address is the asker's own.
    Yourself,
    Reach(u32),
    /// The full-attention groups from `prefix_end` on. Only the last offer has windows and states.
    Offered {
        ticket: Ticket,
        is_last: bool,
    },
}

pub(in crate::offload) fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("a Vec has room")
}

pub(in crate::offload) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    postcard::from_bytes(bytes).map_err(|cause| {
        Error::new(ErrorKind::Incompatible, format!("cannot read another store's message: {cause}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_keep_the_bytes_that_running_peers_expect_and_may_grow() {
        let wish = Wish {
            asker: 1,
            fingerprint: Fingerprint::new([("a", "b")]).unwrap(),
            hash_tokens: 2,
            hashing: "h".into(),
            hashes: vec![Digest([3; 32])],
            end: 4,
            prefix_end: 5,
            limit: 6,
            hit_tokens: 7,
        };
        let fields = [&b"\x01\x01\x01a\x01b\x02\x01h\x01"[..], &[3; 32], &[4, 5, 6, 7]].concat();
        for (tag, question) in (0..).zip([Question::Reach(wish.clone()), Question::Offer(wish)]) {
            assert_eq!(encode(&question), [&[tag][..], &fields].concat());
            assert_eq!(decode(&[encode(&question), vec![9]].concat()), Ok(question));
        }
        let answers = [Answer::Nothing, Answer::Yourself, Answer::Reach(8)];
        assert_eq!(answers.map(|it| encode(&it)), [&[0][..], &[1], &[2, 8]]);
    }
}
