//! The keys of an encrypted stream, used as TLS 1.3 uses its own.
//!
//! Each direction has a key, and a record's number is its nonce. So a record opens only in its own
//! place, of its own direction, of its own stream.

use std::io;

use ring::aead::{self, Aad, LessSafeKey, Nonce};
use ring::hkdf::{HKDF_SHA256, Prk};
use serde::{Deserialize, Serialize};

use crate::wire::invalid;

pub(crate) const TAG_BYTES: usize = aead::MAX_TAG_LEN;
/// At most 16 GiB go under one key, a twentieth of what TLS 1.3 allows for AES-GCM.
const RECORDS_PER_KEY: u64 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Cipher {
    #[serde(rename = "aes-256-gcm")]
    Aes256Gcm,
    #[serde(rename = "chacha20-poly1305")]
    ChaCha20Poly1305,
}

impl Cipher {
    pub fn fastest_here() -> Self {
        if has_aes_instructions() { Self::Aes256Gcm } else { Self::ChaCha20Poly1305 }
    }

    /// AES without its instructions is far slower than ChaCha20, so both ends need them.
    pub fn agreed_with(self, other: Self) -> Self {
        if self == other { self } else { Self::ChaCha20Poly1305 }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Aes256Gcm => "AES-256-GCM",
            Self::ChaCha20Poly1305 => "ChaCha20-Poly1305",
        }
    }

    fn key(self, secret: &Prk) -> LessSafeKey {
        let algorithm = match self {
            Self::Aes256Gcm => &aead::AES_256_GCM,
            Self::ChaCha20Poly1305 => &aead::CHACHA20_POLY1305,
        };
        LessSafeKey::new(secret.expand(&[b"key"], algorithm).expect("a key is short").into())
    }
}

fn has_aes_instructions() -> bool {
    std::cfg_select! {
        target_arch = "x86_64" => {
            is_x86_feature_detected!("aes") && is_x86_feature_detected!("pclmulqdq")
        }
        target_arch = "aarch64" => { std::arch::is_aarch64_feature_detected!("aes") }
        _ => { false }
    }
}

/// What one stream's keys come from. It is not `Clone`, since a second stream would repeat nonces.
#[derive(Serialize, Deserialize)]
pub(crate) struct StreamSecret(pub [u8; 32]);

impl StreamSecret {
    pub fn random() -> Result<Self, getrandom::Error> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).map(|()| Self(bytes))
    }

    pub fn into_keys(self, cipher: Cipher) -> Keys {
        let secret = Prk::new_less_safe(HKDF_SHA256, &self.0);
        let direction = |label: &[u8]| Direction::new(cipher, derive(&secret, label));
        Keys {
            requests: direction(b"kvferry tcp requests"),
            answers: direction(b"kvferry tcp answers"),
        }
    }
}

fn derive(secret: &Prk, label: &[u8]) -> Prk {
    secret.expand(&[label], HKDF_SHA256).expect("a secret is short").into()
}

pub(crate) struct Keys {
    pub requests: Direction,
    pub answers: Direction,
}

/// One end seals its records, and the other opens them in the same order.
pub(crate) struct Direction {
    cipher: Cipher,
    secret: Prk,
    key: LessSafeKey,
    /// Those under the present key.
    records: u64,
}

impl Direction {
    fn new(cipher: Cipher, secret: Prk) -> Self {
        Self { cipher, key: cipher.key(&secret), secret, records: 0 }
    }

    /// Encrypts `record` in place, but for its last [`TAG_BYTES`], which become the tag.
    pub fn seal(&mut self, record: &mut [u8]) {
        let (text, room) = record.split_at_mut(record.len() - TAG_BYTES);
        let nonce = self.next_nonce();
        let tag = self.key.seal_in_place_separate_tag(nonce, Aad::empty(), text);
        room.copy_from_slice(tag.expect("a record is far below the cipher's limit").as_ref());
    }

    /// Decrypts `record` in place. After an error, the stream is of no further use.
    pub fn open<'a>(&mut self, record: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let nonce = self.next_nonce();
        let text = self.key.open_in_place(nonce, Aad::empty(), record).map_err(|_| {
            invalid("a record failed authentication: it was altered, lost, repeated or reordered")
        })?;
        Ok(text)
    }

    fn next_nonce(&mut self) -> Nonce {
        if self.records == RECORDS_PER_KEY {
            *self = Self::new(self.cipher, derive(&self.secret, b"next"));
        }
        let mut nonce = [0; aead::NONCE_LEN];
        nonce[4..].copy_from_slice(&self.records.to_be_bytes());
        self.records += 1;
        Nonce::assume_unique_for_key(nonce)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    const CIPHERS: [Cipher; 2] = [Cipher::Aes256Gcm, Cipher::ChaCha20Poly1305];

    fn keys(seed: u8, cipher: Cipher) -> Keys {
        StreamSecret([seed; 32]).into_keys(cipher)
    }

    fn sealed(direction: &mut Direction) -> [u8; 4 + TAG_BYTES] {
        let mut record = [7; _];
        direction.seal(&mut record);
        record
    }

    #[test]
    fn a_record_opens_in_no_other_direction_stream_or_cipher() {
        for (cipher, other) in CIPHERS.into_iter().zip(CIPHERS.into_iter().rev()) {
            let record = sealed(&mut keys(1, cipher).answers);
            assert_eq!(keys(1, cipher).answers.open(&mut { record }).unwrap(), [7; 4]);
            for mut wrong in
                [keys(1, cipher).requests, keys(2, cipher).answers, keys(1, other).answers]
            {
                assert!(wrong.open(&mut { record }).is_err());
            }
        }
    }

    #[test]
    fn both_ends_change_their_key_together_and_never_return_to_one() {
        for cipher in CIPHERS {
            let [mut sealing, mut opening] = [(); 2].map(|()| keys(1, cipher).answers);
            let mut seen = HashSet::new();
            for _ in 0..3 {
                for _ in 0..2 {
                    let mut record = sealed(&mut sealing);
                    assert!(seen.insert(record), "a key and a nonce were used twice");
                    assert_eq!(opening.open(&mut record).unwrap(), [7; 4]);
                }
                assert_eq!(sealing.records, 2);
                (sealing.records, opening.records) = (RECORDS_PER_KEY, RECORDS_PER_KEY);
            }
        }
    }

    #[test]
    fn the_second_key_is_the_recorded_one() {
        let mut answers = keys(1, Cipher::Aes256Gcm).answers;
        answers.records = 65_536;
        assert_eq!(sealed(&mut answers)[..4], 0x6722_bc2a_u32.to_be_bytes());
    }

    #[test]
    fn aes_is_used_only_if_it_is_the_fastest_at_both_ends() {
        let [aes, chacha] = CIPHERS;
        let agreed = [(aes, aes), (aes, chacha), (chacha, aes)].map(|(a, b)| a.agreed_with(b));
        assert_eq!(agreed, [aes, chacha, chacha]);
    }
}
