//! What can go wrong, sorted by what the caller does next.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or a layout is wrong.
    Config,
    /// The call is wrong: a block id, a token range, a role.
    InvalidRequest,
    /// The two sides' models, geometries or wire versions do not match.
    Incompatible,
    /// The two sides do not share a secret, or an address needs one.
    Untrusted,
    /// The text is not a ticket.
    MalformedTicket,
    /// The ticket was not minted by this producer, or was altered.
    ForeignTicket,
    /// The ticket is from an earlier incarnation of the producer.
    StaleTicket,
    /// The ticket is for other tokens.
    DigestMismatch,
    /// The hold has already ended.
    SpentTicket,
    /// The hold's lease ran out.
    Expired,
    /// The producer took the offer back.
    Withdrawn,
    /// The peer cannot be reached, or stopped answering.
    PeerLost,
    /// No transport could move the bytes.
    Transport,
    /// The device failed the work that the operation waited for.
    Device,
    /// A limit was reached.
    Overloaded,
    /// The caller cancelled, or deregistered the cache.
    Cancelled,
    /// The engine has shut down or failed.
    EngineStopped,
}

/// What a caller should do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remedy {
    /// The same call may work shortly.
    Retry,
    /// This KV is not to be had: compute it.
    Recompute,
    /// It will fail again until a setting or the calling code changes.
    FixConfig,
    /// Start a new engine.
    Restart,
}

impl ErrorKind {
    /// A stable name in snake case, as metrics label it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Config => "config",
            Self::InvalidRequest => "invalid_request",
            Self::Incompatible => "incompatible",
            Self::Untrusted => "untrusted",
            Self::MalformedTicket => "malformed_ticket",
            Self::ForeignTicket => "foreign_ticket",
            Self::StaleTicket => "stale_ticket",
            Self::DigestMismatch => "digest_mismatch",
            Self::SpentTicket => "spent_ticket",
            Self::Expired => "expired",
            Self::Withdrawn => "withdrawn",
            Self::PeerLost => "peer_lost",
            Self::Transport => "transport",
            Self::Device => "device",
            Self::Overloaded => "overloaded",
            Self::Cancelled => "cancelled",
            Self::EngineStopped => "engine_stopped",
        }
    }

    /// What to do about it.
    pub fn remedy(self) -> Remedy {
        match self {
            Self::Config | Self::InvalidRequest | Self::Incompatible | Self::Untrusted => {
                Remedy::FixConfig
            }
            Self::Overloaded => Remedy::Retry,
            Self::EngineStopped => Remedy::Restart,
            _ => Remedy::Recompute,
        }
    }
}

/// A failure: its kind, for code, and its cause, for people.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{}", Printable(message))]
pub struct Error {
    pub(crate) kind: ErrorKind,
    pub(crate) message: String,
}

/// Messages quote clients and peers, who must not be able to forge a line of a log.
pub(crate) struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|it| match Error::escapes(it) {
            true => write!(f, "{}", it.escape_debug()),
            false => write!(f, "{it}"),
        })
    }
}

impl Error {
    /// An error of `kind`. The message names the cause and, where it can, what would be right.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// An error of kind [`ErrorKind::Config`].
    pub fn config(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    /// An error of kind [`ErrorKind::InvalidRequest`].
    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidRequest, message)
    }

    /// What happened.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether a character is never printed raw: it could drive a terminal, break a line, or
    /// reorder the text around it.
    #[doc(hidden)]
    pub fn escapes(character: char) -> bool {
        character.is_control()
            || matches!(
                character,
                '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{206f}'
            )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_a_peer_cannot_start_a_line_or_drive_a_terminal() {
        assert_eq!(Error::invalid("é\n\x1b[2J").to_string(), r"é\n\u{1b}[2J");
    }

    #[test]
    fn separators_and_direction_marks_are_escaped_and_letters_are_not() {
        let marks = "\u{61c}\u{200e}\u{200f}\u{2028}\u{2029}\u{202a}\u{202e}\u{2066}\u{2069}";
        assert_eq!(Error::invalid(marks).to_string(), marks.escape_unicode().to_string());
        let letters = "שלום नमस्ते \"e\u{301}\"";
        assert_eq!(Error::invalid(letters).to_string(), letters);
    }
}
