"""Reading what clients send: unpacking a body, its fields, and the size of its prompt."""
