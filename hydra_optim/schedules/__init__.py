"""How learning rates and weight decay move over a run."""
