"""Helpers and example programs that several test files share."""
