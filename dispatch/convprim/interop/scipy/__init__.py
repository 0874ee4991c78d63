"""Private: what the replacements for SciPy's modules share."""
