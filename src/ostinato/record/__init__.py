"""Run the user's Python once; give a graph, what it read, and what it changed."""
