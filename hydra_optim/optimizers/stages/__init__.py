"""What goes around the update: clipping, Lookahead, the average and master weights."""
