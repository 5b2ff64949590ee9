"""Graphs, types, guards and effects as plain data, with their reference evaluators."""
