//! What lets a link outlive the secret that opened it: each end proves that it has the next.

use parking_lot::Mutex;

use super::secrets::LinkKey;
use super::trust::Trust;

/// Shows that one end of one link has a secret. It is worth nothing to the other end, or elsewhere.
pub(super) type Proof = [u8; 32];

pub(super) struct Credentials {
    pub trust: Trust,
    pub opened_with: LinkKey,
    pub handshake_hash: Vec<u8>,
    pub is_dialler: bool,
    /// The far end's latest. Some may be of a secret that this end has yet to read.
    pub heard: Mutex<Vec<Proof>>,
}

impl Credentials {
    /// Has `send` prove each new set of secrets. Returns once the far end is known to have none of
    /// them.
    pub async fn keep_up(&self, send: impl Fn(&[Proof])) {
        let (mut changes, mut proved) = (self.trust.keyring.subscribe(), vec![self.opened_with]);
        loop {
            let keys = self.trust.link_keys();
            if !keys.iter().any(|key| self.far_end_has(key)) {
                return;
            }
            if keys != proved {
                let proofs = keys.iter().map(|key| self.proof(key, self.is_dialler).into());
                send(&Vec::from_iter(proofs));
                proved = keys;
            }
            changes.changed().await.expect("`trust` has a sender");
        }
    }

    fn far_end_has(&self, key: &LinkKey) -> bool {
        // Comparing with a `blake3::Hash` takes constant time.
        let expected = self.proof(key, !self.is_dialler);
        *key == self.opened_with || self.heard.lock().iter().any(|proof| expected == *proof)
    }

    fn proof(&self, key: &LinkKey, by_dialler: bool) -> blake3::Hash {
        let key = blake3::derive_key("kvferry 2 link proof", key);
        blake3::keyed_hash(&key, &[&self.handshake_hash[..], &[by_dialler.into()]].concat())
    }
}
