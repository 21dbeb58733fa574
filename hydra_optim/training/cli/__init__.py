"""From the command line to a job. Nothing here imports torch until it is needed."""
