"""The way of an inference request: from intake, through its attempts on engines, to its answer."""
