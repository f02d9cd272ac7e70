"""Storages to and from byte ranges, and their placement. The only user of the extension."""
