//! A scriptable kvferry transport for tests.
