"""Tools that measure a live server: replaying a trace against it, and fitting a profile to its times."""
