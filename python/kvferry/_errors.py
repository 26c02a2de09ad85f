"""An exception for each kind of failure."""

from typing import Literal

Remedy = Literal["retry", "recompute", "fix_config", "restart"]

_CLASSES: dict[str, type["Error"]] = {}


class Error(Exception):
    """A failure in kvferry. Calls raise these, and events carry them."""

    kind: str
    """What happened, as metrics label it."""
    remedy: Remedy
    """What to do about it."""

    def __init_subclass__(cls, kind: str | None = None, remedy: Remedy = "recompute") -> None:
        if kind is not None:
            cls.kind, cls.remedy = kind, remedy
            _CLASSES[kind] = cls


def of_kind(kind: str, remedy: Remedy, message: str) -> Error:
    """Called from Rust."""
    error = _CLASSES.get(kind, Error)(message)
    error.kind, error.remedy = kind, remedy
    return error


class ConfigError(Error, ValueError, kind="config", remedy="fix_config"):
    """A setting or a layout is wrong."""


class InvalidRequestError(Error, ValueError, kind="invalid_request", remedy="fix_config"):
    """The call is wrong: a block id, a token range, a role."""


class IncompatibleError(Error, kind="incompatible", remedy="fix_config"):
    """The two sides' models, geometries or wire versions do not match."""


class UntrustedError(Error, kind="untrusted", remedy="fix_config"):
    """The two sides do not share a secret, or an address needs one."""


class TicketError(Error):
    """This ticket will never yield KV."""


class MalformedTicketError(TicketError, kind="malformed_ticket"):
    """The text is not a ticket."""


class ForeignTicketError(TicketError, kind="foreign_ticket"):
    """The ticket was not minted by this producer, or was altered."""


class StaleTicketError(TicketError, kind="stale_ticket"):
    """The ticket is from an earlier incarnation of the producer."""


class DigestMismatchError(TicketError, kind="digest_mismatch"):
    """The ticket is for other tokens."""


class SpentTicketError(TicketError, kind="spent_ticket"):
    """The hold has already ended."""


class ExpiredError(TicketError, kind="expired"):
    """The hold's lease ran out."""


class WithdrawnError(TicketError, kind="withdrawn"):
    """The producer took the offer back."""


class PeerLostError(Error, kind="peer_lost"):
    """The peer cannot be reached, or stopped answering."""


class TransportError(Error, kind="transport"):
    """No transport could move the bytes."""


class DeviceError(Error, kind="device"):
    """The device or its driver failed."""


class OverloadedError(Error, kind="overloaded", remedy="retry"):
    """A limit was reached."""


class CancelledError(Error, kind="cancelled"):
    """The caller cancelled, or deregistered the cache."""


class TimedOutError(CancelledError, TimeoutError):
    """A blocking pull was cancelled at its `timeout`."""


class EngineStoppedError(Error, kind="engine_stopped", remedy="restart"):
    """The engine has shut down or failed."""
