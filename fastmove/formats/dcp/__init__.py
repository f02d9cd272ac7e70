"""A folder of torch.distributed.checkpoint (DCP), read by one process with no group."""
