"""The microkernel: a tile of sums in registers."""
