"""Traces as data: what a trace holds, its interpreter, its archives and its ONNX export."""
