"""Towers, heads and kinds of layer, found from structure."""
