"""Private: the CPU implementations."""
