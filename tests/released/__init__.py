"""Files that each release wrote, and the script that writes them."""
