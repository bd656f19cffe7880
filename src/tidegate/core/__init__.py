"""Every decision, without I/O: events and `now` go in, decisions come out."""
