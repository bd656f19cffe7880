"""What is learned about one engine's speed, and whether it has room for more."""
