"""`Plan.diff`: compares settings, values step by step, and what holds for the whole run."""
