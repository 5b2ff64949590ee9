"""Records one run of the user's Python as a graph, with what the run read and changed."""
