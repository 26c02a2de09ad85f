//! One behaviour suite for every transport.
