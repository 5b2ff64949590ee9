"""Traces as data: what one holds, how it runs operator by operator, and its files."""
