"""Generates tensor programs with Hypothesis and compares every stage of the compiler with eager."""
