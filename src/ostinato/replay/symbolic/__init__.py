"""Executables for graphs with symbolic sizes. Only a program whose sizes change imports this."""
