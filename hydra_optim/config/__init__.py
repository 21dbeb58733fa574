"""Dataclasses, validation and composition. Nothing here imports torch."""
