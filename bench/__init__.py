"""fastmove's benchmark suite. Run `python -m bench --help` from the top of a checkout."""
