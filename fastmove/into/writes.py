"""Moving stored bytes straight into live tensors."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from ..errors import CorruptDataError, remarking
from ..reading.casts import Cast, ConvertingRead, read_converting
from ..reading.deferred import Stored, view_of
from ..tensors.views import CONJUGATE, NEGATIVE, View, signs_of
from ..transfer import engine, hold_storages
from ..transfer.engine import CPU, Pieces, Progress
from ..transfer.spans import Spans, read_all
from .plan import Pair, Plan
from .ties import bytes_spanned, extent_of, has_memory, overlapping

T = TypeVar("T")

_PARTLY = "The target is partly overwritten: load another checkpoint into it before you use it."


class Write(NamedTuple):
    tensor: torch.Tensor
    stored: Stored
    view: View


def choose_writes(plan: Plan) -> list[Write]:
    """Returns the pairs whose bytes can go straight in, and has the others materialized.

    Tensors that overlap go straight in only if all of them can and they cover the same bytes.
    Otherwise the order of the copies matters, and is left to `load_state_dict`.
    """
    writes = []
    entries: list[Any] = [
        None if pair.state is None else pair.state[pair.key] for pair in plan.pairs
    ]
    sources = list(map(plan.deferred.behind, entries))
    uses = collections.Counter(sources)

    def can_go_straight(index: int, group: list[int]) -> bool:
        pair, last = plan.pairs[index], plan.pairs[group[-1]].tensor
        own = pair.tensor
        return (
            sources[index] is not None
            and _can_write(own, entries[index])
            and (own is last or (own.data_ptr(), own.nbytes) == (last.data_ptr(), last.nbytes))
            # Entries that replace tensors stay shared, or apart, just as they are in the file.
            and (not pair.is_replaced or len(group) == uses[sources[index]] == 1)
        )

    for group, in_memory in _overlapping(plan.pairs):
        is_direct = in_memory and all(can_go_straight(index, group) for index in group)
        last = group[-1]
        if is_direct and (stored := sources[last]):  # the entries of tied tensors agree
            writes.append(Write(plan.pairs[last].tensor, stored, view_of(entries[last])))
        for index in group:
            tensor, state, key, device, is_replaced = plan.pairs[index]
            if state is not None and is_direct:
                state[key] = tensor
            elif state is not None:
                if in_memory and not is_replaced:
                    _check_room(tensor, tensor.untyped_storage())
                plan.to_materialize.append((entries[index], device))
    return writes


def _check_room(tensor: torch.Tensor, storage: torch.UntypedStorage) -> None:
    """Neither the engine nor torch's `copy_` would stop at the end of the storage."""
    if tensor.storage_offset() * tensor.itemsize + bytes_spanned(tensor) > storage.nbytes():
        raise RuntimeError(
            f"a tensor of shape {list(tensor.shape)} in the target has a storage that was "
            "freed or shrunk. Give it its memory back before loading into it."
        )


def _overlapping(pairs: list[Pair]) -> Iterator[tuple[list[int], bool]]:
    """The indices of the pairs in ascending groups whose tensors share memory, and whether they
    have any."""
    placed: list[int] = []
    for index, pair in enumerate(pairs):
        if has_memory(pair.tensor):
            placed.append(index)
        else:
            yield [index], False
    for group in overlapping([extent_of(pairs[index].tensor) for index in placed]):
        yield [placed[index] for index in group], True


def _can_write(tensor: torch.Tensor, entry: torch.Tensor) -> bool:
    """Whether copying the entry into this tensor, which has memory, only fills one run of bytes."""
    return (
        _copies_in_torchs_way(type(tensor))
        and tensor.shape == entry.shape
        and not (tensor.is_quantized or signs_of(tensor))
        and (torch.is_inference_mode_enabled() or not tensor.is_inference())
        and engine.ordinal(tensor.device) is not None
        and (tensor.is_contiguous() or _is_dense(tensor))
    )


def _copies_in_torchs_way(kind: type[torch.Tensor]) -> bool:
    return kind is torch.Tensor or (
        kind.__torch_function__ is torch.nn.Parameter.__torch_function__
        and kind.copy_ is torch.Tensor.copy_
    )


def _is_dense(tensor: torch.Tensor) -> bool:
    steps = sorted((step, n) for step, n in zip(tensor.stride(), tensor.shape) if n > 1)
    return all(step == math.prod(n for _, n in steps[:i]) for i, (step, _) in enumerate(steps))


def has_layout(tensor: torch.Tensor, view: View) -> bool:
    """Whether the elements lie in the same order in both, which have the same shape."""
    own = tensor.stride()
    return not view.flags & (CONJUGATE | NEGATIVE) and (
        own == view.stride or all(n == 1 or a == b for n, a, b in zip(view.size, view.stride, own))
    )


def _by_file(writes: list[Write]) -> dict[Spans, list[Write]]:
    files: dict[Spans, list[Write]] = {}
    for write in writes:
        files.setdefault(write.stored.spans, []).append(write)
    return files


def write_all(plan: Plan, writes: list[Write], checksum: bool, progress: Progress) -> int:
    """Carries out the writes, and notes which may have overflowed. Returns the bytes read."""
    files = _by_file(writes)
    reads = [_read_for(spans, own) for spans, own in files.items()]
    for own, overflowed in zip(files.values(), read_converting(reads, checksum, progress)):
        doubtful = overflowed | _reorder(own, checksum)
        plan.suspects |= {write.stored for write in own if write.stored.number in doubtful}
    return sum(s.sizes[n] for s, own in files.items() for n in {w.stored.number for w in own})


def verify_all(writes: list[Write], progress: Progress) -> int:
    """Looks for damage in all that the writes would read. Returns the bytes read."""
    numbers = {spans: {w.stored.number for w in own} for spans, own in _by_file(writes).items()}
    read_all(reads := [spans.checking(own) for spans, own in numbers.items()], True, progress)
    for spans, own in numbers.items():
        spans.locate(own)
    return sum(sum(read.pieces.sizes) for read in reads)


def changing(tensors: list[torch.Tensor], work: Callable[[], T]) -> T:
    """Calls what writes to the tensors' memory, after the work that is queued on the current
    streams. Autograd sees the change."""
    storages = [tensor.untyped_storage() for tensor in tensors]

    def change() -> T:
        for tensor, storage in zip(tensors, storages):
            _check_room(tensor, storage)
        engine.await_pinned(s for s, tensor in zip(storages, tensors) if tensor.is_cpu)
        torch.autograd.graph.increment_version(tensors)
        return work()

    return hold_storages.holding(storages, change)


def overwriting(tensors: list[torch.Tensor], work: Callable[[], object]) -> None:
    """As `changing`, for tensors whose values a failure would lose. The error then says so."""
    with remarking(_PARTLY, (CorruptDataError, OSError)):
        changing(tensors, work)


def halved(progress: Progress) -> Progress:
    """Progress at half speed, for a load that reads everything twice."""
    return progress and (lambda done: progress(done // 2))


def _read_for(spans: Spans, writes: list[Write]) -> ConvertingRead:
    """One read for the tensors whose elements lie in the same order as in the file."""
    whole, numbers, casts = Pieces(), list[int](), list[Cast]()
    converted: dict[int, tuple[torch.dtype, torch.dtype]] = {}
    for tensor, (_, number, _), view in writes:
        if not has_layout(tensor, view):
            continue
        address, device = _place_of(tensor)
        start, size = view.offset * view.dtype.itemsize, tensor.numel() * view.dtype.itemsize
        if size == spans.sizes[number]:
            if view.dtype != tensor.dtype:
                converted[len(numbers)] = view.dtype, tensor.dtype
            numbers.append(number)
            whole.addresses.append(address)
            whole.sizes.append(tensor.nbytes)
            whole.devices.append(device)
        else:
            dtypes = [torch.uint8] * 2 if view.dtype == tensor.dtype else [view.dtype, tensor.dtype]
            casts.append(Cast(number, start, start + size, dtypes[0], dtypes[1], address, device))
    read = ConvertingRead(spans, numbers, whole)
    read.casts += casts
    for index, pair in converted.items():
        read.convert(index, *pair)
    return read


def _reorder(writes: list[Write], checksum: bool) -> set[int]:
    """Fills the tensors that `_read_for` leaves, a storage at a time. Returns their spans."""
    by_span: dict[int, list[Write]] = {}
    for write in writes:
        if not has_layout(write.tensor, write.view):
            by_span.setdefault(write.stored.number, []).append(write)
    for own in by_span.values():
        storage = own[0].stored.read(checksum)
        for tensor, _, view in own:
            _copy(tensor.detach(), view.over(storage).detach())
    return set(by_span)


def _place_of(tensor: torch.Tensor) -> tuple[int, int]:
    device = engine.ordinal(tensor.device)
    assert device is not None
    return tensor.data_ptr(), device


def _copy(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """Copies through the host. torch would reorder on the device, in extra memory there."""
    staged = tensor if tensor.is_cpu else torch.empty_like(tensor, device=CPU)
    staged.copy_(source)
    if staged is not tensor:
        address, device = _place_of(tensor)
        pieces = Pieces([address], [tensor.nbytes], [device])
        engine.copy(pieces, [staged.data_ptr()], outward=False, checksum=False)
