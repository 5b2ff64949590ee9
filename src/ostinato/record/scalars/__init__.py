"""Python numbers that change between calls, followed as values of the graph."""
