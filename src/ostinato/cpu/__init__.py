"""Plan to native code."""
