"""Vector code for fused loop nests, and for the epilogues of products."""
