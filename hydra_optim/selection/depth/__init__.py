"""Blocks, and how deep each parameter lies."""
