"""Passes over lists of tensors."""
