"""What `fastmove convert` does to a listing. `convert.py` drives it."""
