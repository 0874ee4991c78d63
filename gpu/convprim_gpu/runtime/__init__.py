"""The library, the compiler, and a GPU as a device."""
