"""Loading into live objects. `filling.py` drives it."""
