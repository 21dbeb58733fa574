"""Warnings and errors about the training loop. Nothing here changes how a model trains."""
