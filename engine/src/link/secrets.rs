//! Reading secrets, and the keys that come from them.

use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use crate::error::Error;
use crate::ticket::TicketKey;

pub(super) const SECRET_VARIABLE: &str = "KVFERRY_SECRET";
/// Added to the path of `secret_file`, it names a second secret to accept.
const ALSO: &str = ".also";
/// A recorded handshake or ticket lets anyone guess offline, so a password will not do.
const SECRET_BYTES: std::ops::RangeInclusive<usize> = 16..=4096;

pub(crate) type LinkKey = [u8; 32];

/// All that is derived from one secret.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Keys {
    pub link: LinkKey,
    pub ticket: TicketKey,
}

impl Keys {
    pub fn derive(secret: &[u8]) -> Self {
        let derive = |purpose| blake3::derive_key(purpose, secret);
        let ticket = TicketKey(derive("kvferry 1 ticket seal"));
        Self { link: derive("kvferry 1 control link"), ticket }
    }

    /// `source` is what an error calls the secret.
    pub fn checked(source: &str, secret: &[u8]) -> Result<Self, Error> {
        if SECRET_BYTES.contains(&secret.len()) {
            return Ok(Self::derive(secret));
        }
        Err(Error::config(format!(
            "{source} has {} bytes; it needs {} to {}, such as from `openssl rand -hex 32`",
            secret.len(),
            SECRET_BYTES.start(),
            SECRET_BYTES.end()
        )))
    }

    pub fn from_environment() -> Option<Result<Self, Error>> {
        let value = std::env::var_os(SECRET_VARIABLE).filter(|value| !value.is_empty())?;
        Some(Self::checked("the secret", as_typed(&value.into_vec())))
    }

    /// Tells secrets apart in a log, and gives away less than a ticket does.
    pub fn label(&self) -> String {
        blake3::keyed_hash(&self.link, b"label").to_hex()[..8].into()
    }
}

/// The secrets of an engine at one moment.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Keyring {
    /// It seals tickets, and is the first to be tried on a peer.
    pub used: Keys,
    pub also: Option<Keys>,
}

impl Keyring {
    pub fn of(used: Keys) -> Self {
        Self { used, also: None }
    }

    /// What `secret_file` and the file beside it hold now.
    pub fn read(secret_file: &Path) -> Result<Self, Error> {
        let mut beside = secret_file.as_os_str().to_owned();
        beside.push(ALSO);
        let keys = |path: &Path, bytes: io::Result<Vec<u8>>| {
            let unreadable =
                |error| Error::config(format!("cannot read `secret_file` {path:?}: {error}"));
            Keys::checked(&format!("the secret in {path:?}"), as_typed(&bytes.map_err(unreadable)?))
        };
        let (used, beside) = (keys(secret_file, read(secret_file))?, Path::new(&beside));
        let also = beside.exists().then(|| keys(beside, read(beside))).transpose()?;
        Ok(Self { used, also })
    }

    /// Each that is accepted, once, and the one in use first.
    pub fn accepted(self) -> impl Iterator<Item = Keys> {
        std::iter::once(self.used).chain(self.also.filter(|also| *also != self.used))
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(2 * *SECRET_BYTES.end() as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Without the byte-order mark and line end that an editor may have added.
fn as_typed(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii()
}
