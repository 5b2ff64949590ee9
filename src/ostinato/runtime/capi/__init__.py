"""CPython and libtorch as generated code sees them. Every object is an `i64`, its address."""
