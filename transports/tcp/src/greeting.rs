//! What the two ends say over the control link, before any stream is opened.
//!
//! Each message has a fixed part, which the first release knows. Its optional fields follow as a
//! JSON object, unless there are none. Every release ignores the fields that it does not know.

use std::net::IpAddr;

use kvferry_engine::transport::TransportError;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cipher::{Cipher, Keys, StreamSecret};
use crate::wire::Token;

/// How a producer refuses a greeting that asks for no encryption. A consumer that can encrypt
/// knows these words and greets again, so they never change.
pub(crate) const ONLY_ENCRYPTED: &str =
    "the producer has `encrypt` set, and this consumer cannot encrypt; upgrade it";

/// The optional fields of a [`Hello`](crate::wire::Hello).
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Wishes {
    /// Asks for encryption, and names the cipher that is fastest at the consumer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cipher: Option<Cipher>,
    /// Asks for streams on a rail, by the indices of the consumer's card and the producer's. They
    /// replace that pair's earlier ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pair: Option<[usize; 2]>,
}

/// The optional fields of a [`Welcome`](crate::wire::Welcome).
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Terms {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encryption: Option<Encryption>,
    /// The producer's cards.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rails: Vec<IpAddr>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Encryption {
    pub cipher: Cipher,
    /// One for each token. Unlike a token, it never shows on a stream.
    pub secrets: Vec<StreamSecret>,
}

/// What one stream is opened with, once.
pub(crate) struct Admission {
    pub token: Token,
    pub keys: Option<Keys>,
}

impl Admission {
    /// Under encryption, a token that has no secret admits nothing.
    pub fn of_each(tokens: Vec<Token>, encryption: Option<Encryption>) -> Vec<Self> {
        let Some(Encryption { cipher, secrets }) = encryption else {
            return tokens.into_iter().map(|token| Self { token, keys: None }).collect();
        };
        let keys = secrets.into_iter().map(|secret| Some(secret.into_keys(cipher)));
        tokens.into_iter().zip(keys).map(|(token, keys)| Self { token, keys }).collect()
    }
}

pub(crate) fn encode(
    fixed: &impl Serialize,
    optional: &impl Serialize,
) -> Result<Vec<u8>, TransportError> {
    let mut message = postcard::to_stdvec(fixed).map_err(TransportError::failed)?;
    let optional = serde_json::to_vec(optional).map_err(TransportError::failed)?;
    if optional != b"{}" {
        message.extend(optional);
    }
    Ok(message)
}

pub(crate) fn decode<F: DeserializeOwned, O: DeserializeOwned + Default>(
    message: &[u8],
) -> Option<(F, O)> {
    match postcard::take_from_bytes(message).ok()? {
        (fixed, []) => Some((fixed, O::default())),
        (fixed, optional) => Some((fixed, serde_json::from_slice(optional).ok()?)),
    }
}
