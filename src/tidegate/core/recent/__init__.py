"""What became of the requests of the last minute. The diagnosis reads it."""
