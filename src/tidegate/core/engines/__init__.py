"""What is known of each engine: its load, its failures, its caps and its cache."""
