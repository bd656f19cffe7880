"""What the APIs look like: routes, bodies, events and errors."""
