"""The kernels that add up partial sums, and the bias gradient."""
