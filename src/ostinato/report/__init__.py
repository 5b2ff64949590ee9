"""Explanations of what was recorded, fused, guarded or refused."""
