"""What differs among versions of torch, among systems, and from fastmove's earlier layouts."""
