"""What the CUDA implementations share."""
