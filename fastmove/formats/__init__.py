"""The containers: a reader for each, and the writers. docs/formats.md describes each format."""
