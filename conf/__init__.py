"""Private: validated problems, machine facts, and the pure planners that turn the two into confs."""
