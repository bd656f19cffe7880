"""HTTP in and out. It carries out the decisions of the core."""
