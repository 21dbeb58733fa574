"""From a hand-built optimizer to the config that a person would have written for it."""
