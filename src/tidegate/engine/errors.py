class StartupError(Exception):
    """A reason not to start that a restart cannot mend. The message says what to change."""
