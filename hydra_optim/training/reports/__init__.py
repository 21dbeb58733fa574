"""What a run or a sweep prints and writes. Nothing here imports torch until it is needed."""
