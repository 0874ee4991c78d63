"""Private: the CUDA implementations. Importing them needs no GPU, driver or toolkit."""
