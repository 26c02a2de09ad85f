//! The shared secret, and which addresses may be used without one.

use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use crate::config::EngineConfig;
use crate::error::{Error, ErrorKind};
use crate::ticket::{Terms, Ticket, TicketKey};

const SECRET_VARIABLE: &str = "KVFERRY_SECRET";
/// A recorded handshake or ticket lets anyone guess offline, so a password will not do.
const SECRET_BYTES: std::ops::RangeInclusive<usize> = 16..=4096;

#[derive(Clone)]
pub(crate) struct Trust {
    pub has_secret: bool,
    pub link_key: [u8; 32],
    pub ticket_key: TicketKey,
    insecure: bool,
}

impl Trust {
    pub fn new(config: &EngineConfig) -> Result<Self, Error> {
        let secret = match (&config.secret, &config.secret_file) {
            (Some(secret), _) => Some(secret.0.clone()),
            (None, Some(path)) => Some(as_typed(&read(path)?)),
            (None, None) => std::env::var_os(SECRET_VARIABLE)
                .filter(|value| !value.is_empty())
                .map(|value| as_typed(&value.into_vec())),
        };
        if let Some(secret) = secret.as_ref().filter(|it| !SECRET_BYTES.contains(&it.len())) {
            return Err(Error::config(format!(
                "the secret has {} bytes; it needs {} to {}, such as from `openssl rand -hex 32`",
                secret.len(),
                SECRET_BYTES.start(),
                SECRET_BYTES.end()
            )));
        }
        Ok(Self::with_secret(secret.as_deref(), config.insecure))
    }

    pub fn with_secret(secret: Option<&[u8]>, insecure: bool) -> Self {
        let derive = |purpose| blake3::derive_key(purpose, secret.unwrap_or_default());
        Self {
            has_secret: secret.is_some(),
            link_key: derive("kvferry 1 control link"),
            ticket_key: TicketKey(derive("kvferry 1 ticket seal")),
            insecure,
        }
    }

    pub fn mint(&self, terms: Terms) -> Ticket {
        self.ticket_key.mint(terms)
    }

    pub fn check(&self, ticket: &Ticket) -> Result<(), Error> {
        self.ticket_key.check(ticket)
    }

    pub fn permit(&self, doing: &str, address: SocketAddr) -> Result<(), Error> {
        if self.has_secret || self.insecure || address.ip().to_canonical().is_loopback() {
            return Ok(());
        }
        let message = format!(
            "{doing} {address}, which is not loopback, needs a shared secret \
             ({SECRET_VARIABLE} or `secret_file`) or `insecure = true`"
        );
        Err(Error::new(ErrorKind::Untrusted, message))
    }
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    use std::io::Read;
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(2 * *SECRET_BYTES.end() as u64).read_to_end(&mut bytes))
        .map_err(|error| Error::config(format!("cannot read `secret_file` {path:?}: {error}")))?;
    Ok(bytes)
}

/// Without the byte-order mark and line end that an editor may have added.
fn as_typed(bytes: &[u8]) -> Vec<u8> {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii().to_vec()
}
