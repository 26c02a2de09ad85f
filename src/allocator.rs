//! Refuses allocator settings that would remap memory under a transport that pins it.
