"""Optional adapters. Each imports its own framework, and the core imports none of them."""
