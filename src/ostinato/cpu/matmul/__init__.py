"""The matrix product: register tiles over cache blocks, then a fused epilogue."""
