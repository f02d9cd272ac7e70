"""Opening paths and streams: atomic replacement, background order and progress."""
