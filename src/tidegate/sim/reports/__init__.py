"""What a simulated or replayed run shows: its figures, as a table, JSON or an HTML page."""
