//! Help for tests of transports, connectors and hosts.

pub mod conformance;
