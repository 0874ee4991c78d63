"""Private: validated problems, the pure planners, and what both backends share at run time."""
