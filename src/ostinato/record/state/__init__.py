"""The Python state around a call: what it can read, the guards on that, and what it changes."""
