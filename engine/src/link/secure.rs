//! Opening a link: agreeing on a version, then a Noise handshake keyed by the shared secret.
//!
//! Without a secret the handshake is the same, with a key that everyone knows.

use std::io;
use std::ops::RangeInclusive;
use std::time::Duration;

use snow::{HandshakeState, StatelessTransportState};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use super::credentials::Credentials;
use super::network::Stream;
use super::secrets::LinkKey;
use super::trust::Trust;
use crate::error::{Error, ErrorKind};
use crate::process::Stranger;
use crate::transport::Features;
use crate::wire::Version;

const MAGIC: [u8; 4] = *b"KVFY";
const HAS_SECRET: u8 = 1;
const FULL: u8 = 2;
const NOISE: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
/// Noise's limit on one message, and the part of it that is the authentication tag.
pub(super) const RECORD_BYTES: usize = u16::MAX as usize;
pub(super) const TAG_BYTES: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Dialler,
    /// With `full`, the peer is told that there is no room.
    Listener {
        full: bool,
    },
}

/// Nonce 0 belongs to the handshake.
pub(super) const FIRST_NONCE: u64 = 1;

/// A stream whose far end has the same secret.
pub(crate) struct Channel {
    pub(super) stream: Box<dyn Stream>,
    pub(super) cipher: StatelessTransportState,
    /// How long the far end tolerates silence.
    pub(super) patience: Duration,
    /// The newest that both ends speak.
    pub(super) version: Version,
    pub(super) credentials: Credentials,
    /// The far end's.
    pub features: Features,
}

pub(crate) struct Handshake<'a> {
    pub side: Side,
    pub trust: &'a Trust,
    /// A dialler offers the first, and a listener takes any.
    pub keys: Vec<LinkKey>,
    pub patience: Duration,
    pub versions: RangeInclusive<Version>,
    pub features: Features,
    /// Is told once the far end has greeted as an engine.
    pub stranger: Option<&'a Stranger>,
    /// Replaces the random ephemeral key, so that a test can replay a recording.
    pub ephemeral: Option<&'a [u8; 32]>,
}

impl<'a> Handshake<'a> {
    pub fn new(side: Side, trust: &'a Trust, patience: Duration) -> Self {
        let ([oldest, .., newest], features) = (Version::ALL, Features::ALL);
        Self {
            side,
            trust,
            keys: trust.link_keys(),
            patience,
            versions: oldest..=newest,
            features,
            stranger: None,
            ephemeral: None,
        }
    }

    pub async fn run(self, mut stream: Box<dyn Stream>) -> Result<Channel, Error> {
        let (version, prologue) = self.greet(&mut stream).await?;
        self.stranger.inspect(|stranger| stranger.has_spoken());
        // Version 1 has only the first word.
        let words = [self.patience.as_millis() as u64, self.features.0].map(u64::to_le_bytes);
        let mine = words[..if version == Version::V1 { 1 } else { 2 }].concat();
        let (mut theirs, mut record) = ([[0; 8]; 2], Vec::new());
        let start = |key| self.noise(&prologue, key).map(|noise| (noise, key)).map_err(broken);
        let mut candidates = self.keys.iter().map(start).collect::<Result<Vec<_>, _>>()?;
        if self.side == Side::Dialler {
            candidates.truncate(1);
            say(&mut stream, &mut candidates[0].0, &mine).await?;
        }
        read_record(&mut stream, &mut record).await.map_err(broken)?;
        let understood = candidates.into_iter().find_map(|(mut noise, key)| {
            noise.read_message(&record, theirs.as_flattened_mut()).ok().map(|_| (noise, *key))
        });
        let Some((mut noise, opened_with)) = understood else {
            // An empty record fails the far end's check too, so that it can say why.
            let _ = stream.write_all(&[0, 0]).await;
            return Err(Error::new(ErrorKind::Untrusted, "it has another secret"));
        };
        if self.side != Side::Dialler {
            say(&mut stream, &mut noise, &mine).await?;
        }
        let credentials = Credentials {
            trust: self.trust.clone(),
            opened_with,
            handshake_hash: noise.get_handshake_hash().into(),
            is_dialler: self.side == Side::Dialler,
            heard: Default::default(),
        };
        let cipher = noise.into_stateless_transport_mode().map_err(broken)?;
        // The dialler's first message could be a replay. This record, which needs the new keys, cannot.
        if self.side == Side::Dialler {
            let mut proof = [0; 2 + TAG_BYTES];
            proof[0] = TAG_BYTES as u8;
            cipher.write_message(0, &[], &mut proof[2..]).map_err(broken)?;
            stream.write_all(&proof).await.map_err(broken)?;
        } else {
            read_record(&mut stream, &mut record).await.map_err(broken)?;
            cipher.read_message(0, &record, &mut []).map_err(broken)?;
        }
        let [patience_ms, features] = theirs.map(u64::from_le_bytes);
        let (patience, features) = (Duration::from_millis(patience_ms), Features(features));
        Ok(Channel { stream, cipher, patience, version, credentials, features })
    }

    /// Returns the version to speak, and both greetings, which the handshake then authenticates.
    async fn greet(&self, stream: &mut Box<dyn Stream>) -> Result<(Version, Vec<u8>), Error> {
        let full = self.side == Side::Listener { full: true };
        let flags = (u8::from(self.trust.has_secret) * HAS_SECRET) | (u8::from(full) * FULL);
        let (my_oldest, my_newest) = (*self.versions.start() as u8, *self.versions.end() as u8);
        let mine = [&MAGIC[..], &[my_oldest, my_newest, flags]].concat();
        let mut theirs = [0; 7];
        stream.write_all(&mine).await.map_err(broken)?;
        stream.read_exact(&mut theirs).await.map_err(broken)?;

        let [magic @ .., oldest, newest, their_flags] = theirs;
        if magic != MAGIC {
            return Err(Error::new(ErrorKind::Incompatible, "it is not a kvferry engine"));
        }
        let is_common =
            |it: &Version| self.versions.contains(it) && (oldest..=newest).contains(&(*it as u8));
        let version = Version::ALL.into_iter().rfind(is_common).ok_or_else(|| {
            let message = format!(
                "it speaks wire versions {oldest} to {newest}, and this engine {my_oldest} to {my_newest}"
            );
            Error::new(ErrorKind::Incompatible, message)
        })?;
        if (flags | their_flags) & FULL != 0 {
            return Err(Error::new(
                ErrorKind::Overloaded,
                "the listener has reached `limits.peers`",
            ));
        }
        if (flags ^ their_flags) & HAS_SECRET != 0 {
            let which = if self.trust.has_secret { "this engine" } else { "it" };
            return Err(Error::new(ErrorKind::Untrusted, format!("only {which} has a secret")));
        }
        let greetings =
            if self.side == Side::Dialler { [&mine[..], &theirs] } else { [&theirs, &mine[..]] };
        Ok((version, greetings.concat()))
    }

    fn noise(&self, prologue: &[u8], key: &LinkKey) -> Result<HandshakeState, snow::Error> {
        let mut builder = snow::Builder::new(NOISE.parse()?).prologue(prologue)?.psk(0, key)?;
        if let Some(key) = self.ephemeral {
            builder = builder.fixed_ephemeral_key_for_testing_only(key);
        }
        match self.side {
            Side::Dialler => builder.build_initiator(),
            Side::Listener { .. } => builder.build_responder(),
        }
    }
}

async fn say(
    stream: &mut Box<dyn Stream>,
    noise: &mut HandshakeState,
    payload: &[u8],
) -> Result<(), Error> {
    let mut message = [0; 128];
    let len = noise.write_message(payload, &mut message).map_err(broken)?;
    let header = (len as u16).to_le_bytes();
    stream.write_all(&[&header, &message[..len]].concat()).await.map_err(broken)
}

/// A record is a Noise message after its length, as two little-endian bytes.
pub(super) async fn read_record(
    stream: &mut (impl AsyncRead + Unpin),
    record: &mut Vec<u8>,
) -> io::Result<()> {
    let len = stream.read_u16_le().await?;
    record.resize(len.into(), 0);
    stream.read_exact(record).await.map(drop)
}

fn broken(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::PeerLost, format!("the handshake broke off: {error}"))
}
