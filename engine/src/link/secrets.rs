//! Reading secrets, and the keys that come from them.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::error::Error;
use crate::ticket::TicketKey;

pub(super) const SECRET_VARIABLE: &str = "KVFERRY_SECRET";
/// Added to the path of `secret_file`, it names a second secret to accept.
const ALSO: &str = ".also";
/// A recorded handshake or ticket lets anyone guess offline, so a password will not do.
const SECRET_BYTES: std::ops::RangeInclusive<usize> = 16..=4096;
const ROOT: u32 = 0;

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

    /// Each that is accepted, once, and the one in use first.
    pub fn accepted(self) -> impl Iterator<Item = Keys> {
        std::iter::once(self.used).chain(self.also.filter(|also| *also != self.used))
    }
}

/// `secret_file`, and the file beside it.
pub(super) struct SecretFiles {
    path: PathBuf,
    /// Whose the first was at the start. In a folder such as `/tmp`, anyone can take a free name.
    owner: u32,
}

impl SecretFiles {
    pub fn at(path: &Path) -> Result<Self, Error> {
        let owner = path.symlink_metadata().map_err(|error| unreadable(path, error))?.uid();
        Ok(Self { path: path.into(), owner })
    }

    /// What they hold now. A template may leave the second empty, in place of leaving it out.
    pub fn read(&self) -> Result<Keyring, Error> {
        let keys =
            |path: &Path, secret: &[u8]| Keys::checked(&format!("the secret in {path:?}"), secret);
        let used = keys(&self.path, &self.secret_in(&self.path)?)?;
        let mut beside = self.path.clone();
        beside.as_mut_os_string().push(ALSO);
        let also = beside.exists().then(|| self.secret_in(&beside)).transpose()?;
        let also = also.filter(|it| !it.is_empty()).map(|it| keys(&beside, &it)).transpose()?;
        Ok(Keyring { used, also })
    }

    fn secret_in(&self, path: &Path) -> Result<Vec<u8>, Error> {
        let owner = Self::at(path)?.owner;
        if ![ROOT, self.owner].contains(&owner) {
            let expected = self.owner;
            let why = format!("it belongs to user {owner}, and the secret to user {expected}");
            return Err(unreadable(path, why));
        }
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(2 * *SECRET_BYTES.end() as u64).read_to_end(&mut bytes))
            .map_err(|error| unreadable(path, error))?;
        Ok(as_typed(&bytes).into())
    }
}

fn unreadable(path: &Path, why: impl Display) -> Error {
    Error::config(format!("cannot read `secret_file` {path:?}: {why}"))
}

/// Without the byte-order mark and line end that an editor may have added.
fn as_typed(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::lchown;

    use super::*;

    const SECRET: &str = "sixteen bytes or more";

    #[test]
    fn an_empty_second_file_holds_no_secret() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("secret");
        fs::write(&path, SECRET).unwrap();
        for nothing in ["", "\n", "\u{feff}\r\n"] {
            fs::write(folder.path().join("secret.also"), nothing).unwrap();
            let keyring = SecretFiles::at(&path).unwrap().read().unwrap();
            assert!(keyring == Keyring::of(Keys::derive(SECRET.as_bytes())));
        }
    }

    #[test]
    fn a_file_that_another_user_has_put_there_is_not_read() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, SECRET).unwrap();
        if SecretFiles::at(file.path()).unwrap().owner == ROOT {
            lchown(&file, Some(1), None).unwrap();
        }
        let mut files = SecretFiles::at(file.path()).unwrap();
        assert!(files.read().is_ok());
        files.owner += 1;
        let message = files.read().err().unwrap().to_string();
        assert!(message.contains("it belongs to user"), "{message}");
    }
}
