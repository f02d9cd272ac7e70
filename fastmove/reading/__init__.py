"""What every load does, whatever the format: its options and steps, `select`, `rename`, `dtype`."""
