"""An inference request, through its attempts on engines to its answer."""
