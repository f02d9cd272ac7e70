"""Running a pickler with the rules, and saying where it failed."""
