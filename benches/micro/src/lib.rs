//! Micro-benchmarks of kvferry.
