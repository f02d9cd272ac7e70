"""The record that `fastmove.pickle` writes: a valid pickle whose parts can be streamed."""
