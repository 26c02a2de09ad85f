//! Tells how much of a finished decode's KV a later prompt can use, without showing its tokens.
//!
//! Decode digests prefixes of its sequence, and its ticket seals the digest of that list. Servers of
//! every release must agree on the prefixes, and on the text.

use std::fmt;
use std::str::FromStr;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use kvferry_engine::layout::GroupKind;
use kvferry_engine::{Digest, Error, ErrorKind, Ticket};

use super::scheduler::Shared;
use crate::{GroupShape, Instance, Request};

/// Digests in a trail, which travels in a reply and in a request: under 6 KB of text.
const MAX_MARKS: u32 = 128;
/// Marks lie at multiples of this, whatever the two sides' blocks are.
const GRAIN_TOKENS: u32 = 16;
const DIGEST_BYTES: usize = 32;
const SEPARATOR: char = '~';

/// The digests of a sequence's prefixes. The last is of all of it.
pub(super) struct Trail(Vec<Digest>);

/// What decode returns, and the next turn's prefill is given.
pub(super) struct WayBack {
    pub ticket: Ticket,
    pub trail: Trail,
}

/// What a prompt can load from a [`WayBack`].
#[derive(Clone, Copy)]
pub(super) struct Overlap {
    tokens: u32,
    /// Whether a load may end before them.
    is_divisible: bool,
}

fn marks(tokens: u32) -> Vec<u32> {
    let stride = tokens.div_ceil(MAX_MARKS).max(1).next_multiple_of(GRAIN_TOKENS);
    (stride..tokens).step_by(stride as usize).chain([tokens]).collect()
}

impl Trail {
    pub fn of(request: &dyn Request, tokens: u32) -> Option<Self> {
        let marks = marks(tokens);
        let digests = request.prefix_digests(&marks);
        (digests.len() == marks.len()).then_some(Self(digests))
    }

    /// It has a context of its own, so that no prompt's digest can be made to equal it.
    pub fn digest(&self) -> Digest {
        Digest(blake3::derive_key("kvferry trail 1", &self.bytes()))
    }

    fn bytes(&self) -> Vec<u8> {
        self.0.iter().flat_map(|digest| digest.0).collect()
    }
}

impl WayBack {
    /// Only a claim with the trail's digest shows that the trail is the ticket's.
    pub fn overlap(&self, instance: &Instance, request: &dyn Request) -> Result<Overlap, Error> {
        let (held, marks) = (self.ticket.tokens(), marks(self.ticket.tokens()));
        let ours = request.prefix_digests(&marks);
        let equal = ours.iter().zip(&self.trail.0).take_while(|(ours, theirs)| ours == theirs);
        let common = marks.iter().zip(equal).last().map_or(0, |(&mark, _)| mark);

        let has_kept_all = |group: &GroupShape| match group.kind {
            GroupKind::Window { tokens } => held < tokens,
            kind => kind == GroupKind::Full,
        };
        let is_divisible = instance.groups.iter().all(has_kept_all);
        let tokens = match (common == held, is_divisible) {
            (true, _) if !instance.groups.iter().all(GroupShape::is_full) => held,
            // A drafter's KV of the last few depends on tokens that follow, and those may differ.
            (_, true) => instance.loadable(common),
            (_, false) => 0,
        };
        if tokens > 0 {
            return Ok(Overlap { tokens, is_divisible });
        }
        let cause = match common {
            0 => "the prompt does not begin with the tokens that decode holds".into(),
            _ => format!(
                "the prompt has only {common} of decode's {held} tokens, and a window or a state \
                 cannot be rewound"
            ),
        };
        Err(Error::new(ErrorKind::DigestMismatch, cause))
    }
}

impl Overlap {
    /// The tokens after the `first` that are worth loading.
    pub fn gain(self, shared: &Shared, request: &dyn Request, first: u32) -> u32 {
        let end = self.tokens.min(shared.instance.loadable(request.tokens()));
        let gain = end.saturating_sub(first);
        let is_usable = self.is_divisible || end == self.tokens;
        if is_usable && gain >= shared.bidirectional.recompute_threshold { gain } else { 0 }
    }
}

impl fmt::Display for WayBack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{SEPARATOR}{}", self.ticket, URL_SAFE_NO_PAD.encode(self.trail.bytes()))
    }
}

impl FromStr for WayBack {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (ticket, trail) = text.split_once(SEPARATOR).unwrap_or((text, ""));
        let ticket: Ticket = ticket.parse()?;
        let length = base64::encoded_len(marks(ticket.tokens()).len() * DIGEST_BYTES, false);
        let bytes = Some(trail).filter(|trail| Some(trail.len()) == length);
        let bytes =
            bytes.and_then(|trail| URL_SAFE_NO_PAD.decode(trail).ok()).ok_or_else(|| {
                let cause = "the digests after decode's ticket are cut short or garbled";
                Error::new(ErrorKind::MalformedTicket, cause)
            })?;
        let digests = bytes.as_chunks::<DIGEST_BYTES>().0.iter().copied().map(Digest);
        Ok(Self { ticket, trail: Trail(digests.collect()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_are_few_close_and_end_with_the_sequence() {
        assert_eq!(marks(40), [16, 32, 40]);
        assert_eq!(marks(32), [16, 32]);
        assert_eq!(marks(2049)[..2], [32, 64]);
        for tokens in (0..5000).chain([131_072, 1_000_003, u32::MAX]) {
            let marks = marks(tokens);
            assert!(marks.len() <= MAX_MARKS as usize && marks.last() == Some(&tokens));
            assert!(marks[0] <= tokens / MAX_MARKS + GRAIN_TOKENS && marks.is_sorted());
        }
    }
}
