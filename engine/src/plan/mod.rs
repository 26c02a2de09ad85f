//! Which bytes of which producer rank make up this rank's cache.
