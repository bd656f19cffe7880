"""Who may wait, in which order, and for how long."""
