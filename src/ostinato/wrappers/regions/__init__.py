"""Regions: replays of the parts of a function or a script that cannot replay whole."""
