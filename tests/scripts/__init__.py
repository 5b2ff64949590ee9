"""Generated scripts that mix tensor work with Python, run in regions and compared with eager."""
