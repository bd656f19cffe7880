"""One typed schema, from which flags and file keys both derive."""
