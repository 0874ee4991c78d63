"""The library, its threads, and the host as a device."""
