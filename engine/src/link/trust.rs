//! The secrets in force, and which addresses may be used without one.

use std::net::SocketAddr;

use tokio::sync::watch;

use super::secrets::{Keyring, Keys, LinkKey, SECRET_VARIABLE, SecretFiles};
use crate::config::EngineConfig;
use crate::error::{Error, ErrorKind};
use crate::ticket::{Terms, Ticket};

/// Clones share their secrets.
#[derive(Clone)]
pub(crate) struct Trust {
    pub has_secret: bool,
    pub(super) keyring: watch::Sender<Keyring>,
    insecure: bool,
}

impl Trust {
    pub fn new(config: &EngineConfig) -> Result<Self, Error> {
        let keyring = match (&config.secret, &config.secret_file) {
            (Some(secret), _) => Some(Keyring::of(Keys::checked("the secret", &secret.0)?)),
            (None, Some(path)) => Some(SecretFiles::at(path)?.read()?),
            (None, None) => Keys::from_environment().transpose()?.map(Keyring::of),
        };
        if config.encrypt && keyring.is_none() {
            return Err(Error::config(format!(
                "`encrypt` needs a shared secret ({SECRET_VARIABLE} or `secret_file`), or anyone \
                 could pose as a peer"
            )));
        }
        Ok(Self::with_keyring(keyring, config.insecure))
    }

    #[cfg(feature = "testing")]
    pub fn with_secret(secret: Option<&[u8]>, insecure: bool) -> Self {
        Self::with_keyring(secret.map(Keys::derive).map(Keyring::of), insecure)
    }

    fn with_keyring(keyring: Option<Keyring>, insecure: bool) -> Self {
        let known_to_all = Keyring::of(Keys::derive(b""));
        let has_secret = keyring.is_some();
        Self { has_secret, keyring: watch::Sender::new(keyring.unwrap_or(known_to_all)), insecure }
    }

    pub fn mint(&self, terms: Terms) -> Ticket {
        self.keyring.borrow().used.ticket.mint(terms)
    }

    pub fn check(&self, ticket: &Ticket) -> Result<(), Error> {
        let Keyring { used, also } = *self.keyring.borrow();
        used.ticket.check(ticket).or_else(|error| also.ok_or(error)?.ticket.check(ticket))
    }

    /// In the order in which to try them.
    pub fn link_keys(&self) -> Vec<LinkKey> {
        self.keyring.borrow().accepted().map(|keys| keys.link).collect()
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
