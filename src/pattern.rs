//! Bytes that can be predicted from logical coordinates, to check a handoff with.
