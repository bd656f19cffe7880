"""The table of routes, and every route that does not pass the queue."""
