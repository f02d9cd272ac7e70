"""Writes what DCP's ranks would, with its own planner and writer, from one process."""

import itertools

import torch
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType


class Shard(torch.Tensor):
    """One rank's block of a tensor, by DCP's own protocol."""

    @staticmethod
    def of(whole, starts, ends):
        shard = torch.empty(whole.shape, dtype=whole.dtype, device="meta").as_subclass(Shard)
        shard.local = whole[tuple(map(slice, starts, ends))]
        shard.block = ChunkStorageMetadata(torch.Size(starts), shard.local.shape)
        return shard

    def __create_write_items__(self, key, _):
        data = TensorWriteData(self.block, TensorProperties(self.dtype), self.shape)
        return [WriteItem(MetadataIndex(key, self.block.offsets), WriteItemType.SHARD, None, data)]

    def __create_chunk_list__(self):
        return [self.block]

    def __get_tensor_shard__(self, _):
        return self.local


def blocks(whole, mesh):
    """As `torch.chunk` cuts it along each (dimension, count): unevenly, and maybe into nothing."""
    for place in itertools.product(*(range(count) for _, count in mesh)):
        starts, ends = [0] * whole.dim(), list(whole.shape)
        for (dim, count), index in zip(mesh, place):
            if dim is not None and dim < whole.dim():
                step = -(-(ends[dim] - starts[dim]) // count)
                start = min(starts[dim] + index * step, ends[dim])
                starts[dim], ends[dim] = start, min(start + step, ends[dim])
        yield Shard.of(whole, starts, ends)


def save_sharded(state, folder, mesh=((0, 2),)):
    """A dimension of None in the mesh makes replicas."""
    count = len(list(blocks(torch.empty(0), mesh)))

    def of_rank(value, rank):
        if isinstance(value, torch.Tensor):
            return list(blocks(value, mesh))[rank] if value.dim() else value
        if isinstance(value, dict):
            return {key: of_rank(item, rank) for key, item in value.items()}
        return [of_rank(item, rank) for item in value] if isinstance(value, list) else value

    planners = [DefaultSavePlanner() for _ in range(count)]
    writer = FileSystemWriter(folder, per_thread_copy_ahead=0, sync_files=False)
    writer.set_up_storage_writer(True)
    for rank, planner in enumerate(planners):
        planner.set_up_planner(of_rank(state, rank), is_coordinator=rank == 0)
    plans = [writer.prepare_local_plan(planner.create_local_plan()) for planner in planners]
    plans, metadata = planners[0].create_global_plan(plans)
    pairs = zip(writer.prepare_global_plan(plans), planners)
    writer.finish(metadata, [writer.write_data(p.finish_plan(plan), p).wait() for plan, p in pairs])
    return folder
