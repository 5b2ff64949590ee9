"""Gives a recording symbolic sizes, by running its call again over symbols."""
