"""Getting bytes safely onto disk: atomic replacement, background order and progress."""
