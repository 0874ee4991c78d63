"""Private: what the dispatcher and both backends share."""
