//! `kvferry plan`.
