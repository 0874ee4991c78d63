"""How the tuned implementations cut a pass into tasks."""
