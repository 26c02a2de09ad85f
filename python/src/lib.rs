//! The Python module of kvferry.
