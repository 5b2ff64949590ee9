"""Traces: fixed graphs that check their inputs, can be trained, and can be saved."""
