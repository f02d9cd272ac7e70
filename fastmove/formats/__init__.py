"""Bytes on the wire. docs/formats.md describes each format."""
