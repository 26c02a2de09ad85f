"""A scriptable transport, with which a host tests what it does about failed and slow reads."""

from kvferry._native import Gate, Mock, Read, Script

__all__ = ["Gate", "Mock", "Read", "Script"]
