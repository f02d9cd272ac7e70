"""`patch_torch`, and optional adapters. Each adapter imports its own framework."""
