"""Finding, describing, placing and allocating tensors. Nothing here reads or writes a file."""
