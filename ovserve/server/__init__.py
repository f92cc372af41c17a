"""The transports, and the set of graphs that they serve."""
