"""Operators that slide a window over images: convolution as an implicit product, and pooling."""
