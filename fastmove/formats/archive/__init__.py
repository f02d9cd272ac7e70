"""torch's zip checkpoints."""
