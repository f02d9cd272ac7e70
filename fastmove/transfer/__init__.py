"""The engine: storages to and from byte ranges. The only user of the extension."""
