"""A run's state as a checkpoint of torch.distributed.checkpoint.

DCP takes all tensors under one key to be parts or copies of the same. That is known only of a
DTensor: even beside DDP, an optimizer's state or a weight may differ by rank. So a plain tensor's
key has its rank in it, and the ranks compare digests to find those that need be written only once.
Rank 0 is left out of keys, so that stock `dcp.load` finds the ones that it expects.

All that is no tensor goes into each rank's *outline*: its state, with holes for the tensors.

The header is in `fastmove.pt`, which is written first as unfinished, and last with the CRC of DCP's
`.metadata`. For rank R the keys are:

- A tensor's dotted path, after `_fastmove.rankR.` if the lowest rank that has it is not 0.
- `_fastmove.outline.R`: a zip of the `state`, the key and device of each tensor in `holes`, and
  from version 2 on `views`, for tensors that share a storage.
- `_fastmove.copies.R`, from version 2 on: JSON that leads from a key of this rank to the key under
  which the same bytes were written.
- `_fastmove.stamp.TEXT`, from version 3 on: that random text, which ties R's shard to the metadata.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import io
import json
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_saver import save as save_with_dcp
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from ..checkpoint import save
from ..distributed.ranks import Ranks
from ..errors import damaged, warn
from ..files.names import shown
from ..files.places import Place
from ..files.reading import opened
from ..formats.dcp.metadata import Region, SavedTensor
from ..formats.dcp.reader import COPIES, METADATA, OUTLINE, STAMP, DcpReader
from ..into.renames import unwrapped
from ..into.ties import STOCK_TYPES, is_plain
from ..loading import load
from ..reading.optimizer_state import RUN_KEY
from ..snapshots import Snapshot
from ..tensors.containers import Path, Search, dotted
from ..tensors.placement import Placement
from ..tensors.views import signs_of
from ..transfer import engine
from ..transfer.buffers import memory_at
from ..transfer.engine import Pieces
from . import optimizers
from .capture import state_dicts
from .dcp_files import Files
from .renaming import renamed
from .state import RestoreCall, State, StateParts, stepped_by


def _tensors_in(root: Any) -> Search:
    return Search(root, lambda _, value: isinstance(value, torch.Tensor))


def _prefix(rank: int) -> str:
    return f"{RUN_KEY}.rank{rank}." if rank else ""


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return type(tensor) in STOCK_TYPES and is_plain(tensor) and not tensor.is_quantized


def _with_flags_of(data: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """DCP keeps only a tensor's data, so its hole keeps `requires_grad` and being a Parameter."""
    if type(like) is torch.nn.Parameter:
        return torch.nn.Parameter(data, like.requires_grad)
    return data.requires_grad_(like.requires_grad)


def flattened(dicts: dict[Any, Any], rank: int) -> tuple[dict[str, torch.Tensor], bytes]:
    """What DCP is to save, and this rank's outline, which is also part of that."""
    tensors: dict[str, torch.Tensor] = {}
    holes: dict[Path, tuple[str, str]] = {}  # the key and the device of each
    keys: dict[int, str] = {}

    def key_for(path: Path, tensor: torch.Tensor) -> str:
        owner = rank
        if isinstance(tensor, DTensor):
            if any(placement.is_partial() for placement in tensor.placements):
                raise ValueError(
                    f"{dotted(path)} is a partial sum, which DCP cannot save. Redistribute it, "
                    "or save after optimizer.step() and zero_grad()."
                )
            owner = int(tensor.device_mesh.mesh.min())
        if (key := _prefix(owner) + dotted(path)) in tensors:
            raise ValueError(f"two tensors of the state are called {key}. Rename one.")
        tensors[key] = tensor.detach()
        return key

    def take(path: Path, tensor: torch.Tensor) -> torch.Tensor:
        if not (isinstance(tensor, DTensor) or _is_ordinary(tensor)):
            return tensor
        if id(tensor) not in keys:
            keys[id(tensor)] = key_for(path, tensor)
        holes[path] = keys[id(tensor)], str(tensor.device)
        return _with_flags_of(torch.empty(0, device="cpu"), tensor)

    # The extras go last, so that a tensor which is also in the state has its name from there.
    dicts[RUN_KEY] = dicts.pop(RUN_KEY)
    state = _tensors_in(dicts).replaced(take)
    outline = {"state": state, "holes": holes, "views": _views_among(tensors)}
    save(outline, file := io.BytesIO())
    return {**tensors, f"{OUTLINE}{rank}": _as_tensor(file.getvalue())}, file.getvalue()


def _views_among(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[Any, ...]]:
    """DCP writes each tensor apart. For those that share a storage, this has the first one's key,
    the storage's size, and the tensor's offset and strides."""
    users = collections.defaultdict(list)
    for key, tensor in tensors.items():
        is_signed = signs_of(tensor)  # its values are not those in the storage
        if _is_ordinary(tensor) and tensor.numel() and 0 not in tensor.stride() and not is_signed:
            users[tensor.untyped_storage()].append(key)
    return {
        key: (keys[0], storage.nbytes(), tensors[key].storage_offset(), tensors[key].stride())
        for storage, keys in users.items()
        for key in (keys if len(keys) > 1 else ())
    }


def write(snapshot: Snapshot, place: Place, ranks: Ranks) -> int | None:
    """Saves a snapshot of what `flattened` gave. Returns the CRC of the metadata, on rank 0."""
    tensors: dict[str, torch.Tensor] = {}
    prefix = _prefix(ranks.rank)

    def digests() -> dict[str, bytes]:
        tensors.update(snapshot._staged())
        own = (key for key, tensor in tensors.items() if _is_ordinary(tensor) and ranks.count > 1)
        return {key.removeprefix(prefix): _digest(tensors[key]) for key in own}

    found = ranks.each(digests)
    copies = {}  # from a key of this rank to that of the lowest rank with the same bytes
    for name, digest in found[ranks.rank].items():
        owner = next(rank for rank, theirs in enumerate(found) if theirs.get(name) == digest)
        if owner != ranks.rank:
            copies[prefix + name] = _prefix(owner) + name
    tensors = {copies.get(key, key): tensor for key, tensor in tensors.items()}
    tensors[f"{COPIES}{ranks.rank}"] = _as_tensor(json.dumps(copies).encode())
    stamp = uuid.uuid4().hex
    tensors[STAMP + stamp] = _as_tensor(stamp.encode())
    local = (t.to_local() if isinstance(t, DTensor) else t for t in tensors.values())
    files = Files(place, sum(tensor.nbytes for tensor in local))
    try:
        with ranks.communicating() as group:
            save_with_dcp(tensors, storage_writer=files.writer(), process_group=group)
    except CheckpointException as error:  # which is no Exception, and holds every rank's
        rank, (failure, _) = min(error.failures.items())
        raise failure from RuntimeError(f"this happened on rank {rank}")
    return files.metadata_crc


def _digest(tensor: torch.Tensor) -> bytes:
    """SHA-256. Two ranks' CRCs may be equal by chance, and one would get the other's values."""
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    digest = hashlib.sha256(repr((dense.dtype, dense.shape)).encode())
    if dense.nbytes:
        digest.update(memory_at(dense.data_ptr(), dense.nbytes))
    return digest.digest()


def read(call: RestoreCall, place: Place) -> dict[Any, Any]:
    """This rank's state dicts in new tensors, each sharded as the state's own is now."""
    with contextlib.ExitStack() as stack:
        try:
            source = stack.enter_context(opened(*place / METADATA))
        except FileNotFoundError:
            raise damaged(shown(place.path), f"{METADATA} is missing") from None
        reader = DcpReader(source)
        if not reader.ranks:
            raise damaged(source.name, "it has none of a run's own keys")
        dicts, tensors = _allocate(call, reader)
        _fill(reader, tensors)
    return _fit_to_ranks(dicts, place, reader.ranks, call.ranks)


def _allocate(
    call: RestoreCall, reader: DcpReader
) -> tuple[dict[Any, Any], dict[str, torch.Tensor]]:
    """This rank's saved state with unfilled tensors, and those by their keys in the checkpoint."""
    rank = call.ranks.rank % reader.ranks
    outline = load(io.BytesIO(reader.outline(rank)), weights_only=call.weights_only)
    copies, views = reader.copies(rank), outline.get("views", {})
    places = outline["holes"]
    holes = {id(hole): places.get(path) for path, hole in _tensors_in(outline["state"])}
    saved = renamed(outline["state"], call.rename)
    like_at, placement = _like_finder(call.state, saved[RUN_KEY]), Placement(None)
    tensors: dict[str, torch.Tensor] = {}
    storages: dict[str, torch.UntypedStorage] = {}

    def fill(path: Path, hole: torch.Tensor) -> torch.Tensor:
        if not (found := holes[id(hole)]):
            return hole
        key, location = found
        if (written := copies.get(key, key)) in tensors:
            return tensors[written]
        like, facts = like_at(path), reader.tensor(written)
        if location != "cpu":  # a GPU of the same number may now be another rank's
            location = like.device if like is not None else placement.device(location.split(":")[0])
        if key in views and not isinstance(like, DTensor):
            first, size, offset, stride = views[key]
            if first not in storages:
                storages[first] = torch.UntypedStorage(size, device=location)
            tensor = torch.empty(0, dtype=facts.dtype, device=storages[first].device)
            tensor.set_(storages[first], offset, facts.shape, stride)
        else:
            tensor = _empty(facts, like, location)
        tensors[written] = _with_flags_of(tensor, hole)
        return tensors[written]

    return _tensors_in(saved).replaced(fill), tensors


@torch.no_grad()
def _fill(reader: DcpReader, tensors: dict[str, torch.Tensor]) -> None:
    """Reads this rank's part of each, all in one pass."""
    numbers, targets, detours = [], [], []
    for key, tensor in tensors.items():
        region = None
        if isinstance(tensor, DTensor):
            (chunk,) = tensor.__create_chunk_list__()
            tensor, region = tensor.to_local(), Region(tuple(chunk.offsets), tuple(chunk.sizes))
        if not tensor.numel():  # as on a rank that is not in its mesh
            continue
        numbers.append(reader.spans.add(key, reader.tensor(key), region))
        if reader.spans.sizes[numbers[-1]] != tensor.nbytes:
            raise RuntimeError(f"DCP cannot describe how {key} is sharded. Redistribute it.")
        is_driven = engine.ordinal(tensor.device) is not None
        if not (is_driven and tensor.is_contiguous()):
            device = tensor.device if is_driven else "cpu"
            detours.append((tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device=device)))
            tensor = detours[-1][1]
        targets.append(tensor)
    devices: list[Any] = [engine.ordinal(tensor.device) for tensor in targets]
    pieces = Pieces([t.data_ptr() for t in targets], [t.nbytes for t in targets], devices)
    reader.spans.read(numbers, pieces, checksum=True)
    for tensor, contents in detours:
        tensor.copy_(contents)


def _empty(facts: SavedTensor, like: Any, device: Any) -> torch.Tensor:
    """A tensor for a saved one: sharded as the DTensor `like` if it has that shape, and else
    replicated on its mesh. A lone number, such as an optimizer's step, stays plain."""
    size, dtype = facts.shape, facts.dtype
    if not isinstance(like, DTensor) or (like.shape != size and not size):
        return torch.empty(size, dtype=dtype, device=device)
    if like.shape == size:
        return torch.empty_like(like, dtype=dtype)
    whole = torch.empty(size, dtype=dtype, device=like.device)
    return DTensor.from_local(whole, like.device_mesh, [Replicate()] * like.device_mesh.ndim)


def read_file(call: RestoreCall, place: Place) -> dict[Any, Any]:
    """As `read`, from the file of a single process, all of which each rank reads."""
    whole = load(place.path, "cpu", weights_only=call.weights_only, storage_options=place.options)
    whole = renamed(whole, call.rename)
    like_at, shards = _like_finder(call.state, whole[RUN_KEY]), dict[int, torch.Tensor]()
    search = _tensors_in(whole)
    for path, tensor in search:
        if isinstance(like := like_at(path), DTensor) and type(tensor) in STOCK_TYPES:
            mesh, is_alike = like.device_mesh, like.shape == tensor.shape
            if is_alike or tensor.dim():  # an optimizer's step stays plain
                placements = like.placements if is_alike else [Replicate()] * mesh.ndim
                shards[id(tensor)] = distribute_tensor(
                    tensor.detach(), mesh, placements, src_data_rank=None
                )
    dicts = search.replaced(lambda _, tensor: shards.get(id(tensor), tensor))
    return _fit_to_ranks(dicts, place, 1, call.ranks)


def _fit_to_ranks(dicts: dict[Any, Any], place: Place, count: int, ranks: Ranks) -> dict[Any, Any]:
    """Warns if `count`, the number of ranks that saved the dicts, is not today's."""
    if count != ranks.count:
        warn(
            f"{shown(place.path)} was saved by {count} ranks, and there are now {ranks.count}. The "
            "weights and the optimizers' state are resharded, but each rank's data position and "
            "unreduced gradients are those of one earlier rank, so the run will differ."
        )
    if ranks.rank >= count:  # a new rank keeps its own, or two would draw the same numbers
        dicts[RUN_KEY]["random"] = {}
    return dicts


def _like_finder(state: State, extras: Mapping[str, Any]) -> Callable[[Path], torch.Tensor | None]:
    """Returns what finds, by the path of a saved tensor, the live one whose layout it gets."""
    found: dict[Path, torch.Tensor] = {}
    # First, because this makes FSDP2 put back the shards, which an evaluation leaves gathered.
    for path, part in StateParts(state).all.items():
        # A loader would start its workers, and an optimizer's positions may have changed.
        if not isinstance(part, (torch.utils.data.DataLoader, torch.optim.Optimizer)):
            found |= {(*path, *inner): tensor for inner, tensor in _tensors_in(state_dicts(part))}
    parts = StateParts.for_restoring(state, extras)
    owners = parts.parameters | parts.find(extras["gradients"])
    found |= {(RUN_KEY, "gradients", name): parameter for name, parameter in owners.items()}
    for match in optimizers.matches(parts, extras).values():
        parameters = stepped_by(match.optimizer)
        for number, source in match.sources.items():
            found[path := (*match.path, "state", source)] = parameters[number]
            own = _tensors_in(match.optimizer.state.get(parameters[number]))
            found |= {(*path, *inner): tensor for inner, tensor in own}
    likes = {unwrapped(dotted(path)): tensor for path, tensor in found.items()}
    return lambda path: likes.get(unwrapped(dotted(path)), likes.get(unwrapped(dotted(path[:-1]))))
