"""Check guards, choose a recording, apply effects, and bridge to autograd."""
