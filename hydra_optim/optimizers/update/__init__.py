"""The update: batches of like tensors, each taken by one algorithm on one back end."""
