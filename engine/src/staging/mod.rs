//! Device memory over transports that reach only host memory.
