"""The path that every frontend shares: the cache, its entries, and the compiler's way in."""
