"""`Checkpoints`, with all that a training run needs to save and resume."""
