"""From an HTTP request to an exchange: unpacking, reading, describing and measuring it."""
