"""The inline pickle, and all that the mixin does to write one under someone else's pickler."""
