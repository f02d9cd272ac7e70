"""A run's state as a checkpoint of torch.distributed.checkpoint.

DCP takes all tensors under one key to be parts or copies of the same. That is known only of a
DTensor and of what DDP replicates; a buffer, a gradient or a pipeline's stage may differ by rank.
So each tensor has an *owner*, the lowest rank known to share it, which is part of its key. Rank 0
is left out of it, so that stock `dcp.load` finds the keys that it expects.

All that is no tensor goes into each rank's *outline*: its state, with holes for the tensors.
"""

from __future__ import annotations

import collections
import copy
import io
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_saver import save as save_with_dcp
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from ..checkpoint import save
from ..errors import warn
from ..files.names import shown
from ..files.places import Place
from ..into.names import bare
from ..loading import load
from ..snapshots import Snapshot
from ..tensors.placement import Placement
from ..transfer.buffers import view_of
from .dcp_files import Files, read_metadata, read_tensors
from .folder import KEY
from .ranks import Ranks
from .state import Path, State, dotted, parameters, parts, state_dicts, stepped_by

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _mapped(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy of nested containers, with each tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(path, value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change, (*path, i)) for i, item in enumerate(value))
    if type(value) in (dict, collections.OrderedDict, collections.defaultdict):
        value = copy.copy(value)  # with a state dict's versions
        for key, item in value.items():
            value[key] = _mapped(item, change, (*path, key))
    return value


def _parameters_by_path(state: State) -> dict[Path, torch.Tensor]:
    """By the path of its entry in a module's state dict, and of its state in an optimizer's."""
    found: dict[Path, torch.Tensor] = {}
    for path, part in parts(state):
        if isinstance(part, torch.nn.Module):
            found |= {(*path, n): p for n, p in part.named_parameters(remove_duplicate=False)}
        found |= {(*path, "state", number): p for number, p in enumerate(stepped_by(part))}
    return found


def _replicated(state: State) -> dict[torch.Tensor, int]:
    """The parameters that DDP keeps equal, with their owners."""
    modules = (m for _, p in parts(state) if isinstance(p, torch.nn.Module) for m in p.modules())
    return {
        parameter: owner
        for module in modules
        if isinstance(module, DistributedDataParallel)
        for owner in [min(dist.get_process_group_ranks(module.process_group))]
        for name, parameter in module.module.named_parameters()
        if name not in module.parameters_to_ignore
    }


def _outline_key(rank: int) -> str:
    return f"{KEY}.outline.{rank}"


def flattened(
    state: State, dicts: dict[Any, Any], ranks: Ranks
) -> tuple[dict[str, torch.Tensor], io.BytesIO]:
    """What DCP is to save, and this rank's outline, which is also part of that."""
    by_path, replicated = _parameters_by_path(state), _replicated(state)
    tensors: dict[str, torch.Tensor] = {}
    holes: dict[Path, tuple[str, str]] = {}  # the key and the device of each
    taken: dict[int, Path] = {}

    def take(path: Path, tensor: Any) -> Any:
        if path[:2] == (KEY, "uncast") and id(tensor) in taken:
            holes[path] = holes[taken[id(tensor)]]
            return torch.empty(0, device="cpu")
        if isinstance(tensor, DTensor):
            if any(placement.is_partial() for placement in tensor.placements):
                raise ValueError(
                    f"{dotted(path)} is a partial sum, which DCP cannot save. Redistribute it, "
                    "or save after optimizer.step() and zero_grad()."
                )
            owner = int(tensor.device_mesh.mesh.min())
        elif type(tensor) not in _PLAIN or tensor.layout != torch.strided or tensor.is_quantized:
            return tensor
        else:
            parameter: Any = by_path.get(path, by_path.get(path[:-1]))
            owner = replicated.get(parameter, ranks.rank)
            if tensor.is_meta or (owner and parameter not in replicated and tensor.is_cpu):
                return tensor
        key = f"{KEY}.rank{owner}.{dotted(path)}" if owner else dotted(path)
        if key in tensors:
            raise ValueError(f"two tensors of the state are called {key}. Rename one.")
        tensors[key], holes[path] = tensor.detach(), (key, str(tensor.device))
        taken[id(tensor)] = path
        return torch.empty(0, device="cpu")

    outline = {"state": _mapped(dicts, take), "holes": holes}
    save(outline, file := io.BytesIO())
    tensors[_outline_key(ranks.rank)] = torch.frombuffer(
        bytearray(file.getvalue()), dtype=torch.uint8
    )
    file.seek(0)
    return tensors, file


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def write(snapshot: Snapshot, place: Place, ranks: Ranks) -> int | None:
    """Saves a snapshot of what `flattened` gave. Returns the CRC of the metadata, on rank 0."""
    tensors: dict[str, torch.Tensor] = {}
    ranks.each(lambda: tensors.update(snapshot._staged()))
    files = Files(place, sum(_local(tensor).nbytes for tensor in tensors.values()))
    try:
        save_with_dcp(tensors, storage_writer=files.writer(), process_group=ranks.group)
    except CheckpointException as error:  # which is no Exception, and holds every rank's
        rank, (failure, _) = min(error.failures.items())
        raise failure from RuntimeError(f"this happened on rank {rank}")
    return files.metadata_crc


def read(
    state: State, place: Place, crc: int | None, ranks: Ranks, weights_only: bool | None
) -> dict[Any, Any]:
    """This rank's state dicts in new tensors, each sharded as the state's own is now."""
    metadata = read_metadata(place, crc)
    saved = metadata.state_dict_metadata

    def empty(key: str, like: Any, device: Any) -> torch.Tensor:
        size, dtype = saved[key].size, saved[key].properties.dtype
        if not isinstance(like, DTensor) or (like.shape != size and not size):
            return torch.empty(size, dtype=dtype, device=device)
        if like.shape == size:
            return torch.empty_like(like, dtype=dtype)
        whole = torch.empty(size, dtype=dtype, device=like.device)
        return DTensor.from_local(whole, like.device_mesh, [Replicate()] * like.device_mesh.ndim)

    count = sum(key.startswith(f"{KEY}.outline.") for key in saved)
    key = _outline_key(ranks.rank % count)
    read_tensors(place, metadata, {key: (data := empty(key, None, "cpu"))})
    stream = io.BytesIO(view_of(data.data_ptr(), data.nbytes))
    outline = load(stream, weights_only=weights_only)
    likes, tensors, placement = _likes(state), dict[str, torch.Tensor](), Placement(None)

    def fill(path: Path, tensor: torch.Tensor) -> torch.Tensor:
        if path not in outline["holes"]:
            return tensor
        key, location = outline["holes"][path]
        if key in tensors:
            return tensors[key]
        like = _like(likes, path)
        if location != "cpu":  # a GPU of the same number may now be another rank's
            location = like.device if like is not None else placement.device(location.split(":")[0])
        tensors[key] = empty(key, like, location)
        return tensors[key]

    dicts = _mapped(outline["state"], fill)
    read_tensors(place, metadata, tensors)
    return _for_ranks(dicts, place, count, ranks)


def read_file(
    state: State, place: Place, ranks: Ranks, weights_only: bool | None
) -> dict[Any, Any]:
    """The same from the file of a single process, all of which each rank reads."""
    whole = load(place.path, "cpu", weights_only=weights_only, storage_options=place.options)
    likes, shards = _likes(state), dict[int, torch.Tensor]()

    def shard(path: Path, tensor: torch.Tensor) -> torch.Tensor:
        like = _like(likes, path)
        if isinstance(like, DTensor) and type(tensor) in _PLAIN:
            mesh, is_alike = like.device_mesh, like.shape == tensor.shape
            if is_alike or tensor.dim():  # an optimizer's step stays plain
                placements = like.placements if is_alike else [Replicate()] * mesh.ndim
                shards[id(tensor)] = distribute_tensor(
                    tensor.detach(), mesh, placements, src_data_rank=None
                )
        return shards.get(id(tensor), tensor)

    return _for_ranks(_mapped(whole, shard), place, 1, ranks)


def _for_ranks(dicts: dict[Any, Any], place: Place, count: int, ranks: Ranks) -> dict[Any, Any]:
    """`count` is the number of ranks that saved them."""
    if count != ranks.count:
        warn(
            f"{shown(place.path)} was saved by {count} ranks, and there are now {ranks.count}. The "
            "weights and the optimizers' state are resharded, but each rank's data position and "
            "unreduced gradients are those of one earlier rank, so the run will differ."
        )
    if ranks.rank >= count:  # or two ranks would draw the same numbers
        dicts[KEY]["random"] = {}
    return dicts


def _like(likes: dict[str, torch.Tensor], path: Path) -> torch.Tensor | None:
    return likes.get(bare(dotted(path)), likes.get(bare(dotted(path[:-1]))))


def _likes(state: State) -> dict[str, torch.Tensor]:
    """By its name without wrappers, the live tensor whose layout a saved one should get."""
    own: dict[Path, torch.Tensor] = {}
    # First, because this makes FSDP2 put back the shards, which an evaluation leaves gathered.
    for path, part in parts(state):
        if not isinstance(part, torch.utils.data.DataLoader):  # which would start its workers
            _mapped(state_dicts(part), own.__setitem__, path)
    found = {(KEY, "gradients", name): p for name, p in parameters(state).items()}
    likes: dict[Path, torch.Tensor] = {**found, **_parameters_by_path(state), **own}
    return {bare(dotted(path)): tensor for path, tensor in likes.items()}
