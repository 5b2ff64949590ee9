"""Generated programs over Python state, each of whose leaves is changed after compiling."""
