"""Letting forward and backward run beside the copy of what only an optimizer changes.

The next `step()` has to wait for that copy. It is reached through one of torch's global step hooks,
because a hook on the optimizer would be saved with it, and a wrapper may step another optimizer
than the one that was named. The hook is there only while a snapshot needs it.
"""

from __future__ import annotations

import collections
import functools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from .._compat import _torch
from ..pickling.explain import path_to
from ..transfer.boxes import Box
from ..transfer.hostcopy import HostCopy

Optimizers = Optimizer | Iterable[Optimizer] | None

_STEP_CODE = Optimizer.profile_hook_step(lambda: None).__code__  # around every step()

_lock = threading.RLock()
_started: list[weakref.ref[Overlap]] = []
_hook: list[RemovableHandle] = []  # empty, or the one


class _Promised(NamedTuple):
    """A tensor that only `step()` may change, and its version when the copy began."""

    tensor: torch.Tensor
    version: int
    storage: torch.UntypedStorage


class Overlap:
    """A copy of storages, and the promise under which some of it runs beside training."""

    def __init__(
        self,
        obj: object,
        storages: Sequence[torch.UntypedStorage],
        optimizers: Optimizers,
        boxes: Sequence[Box] | None = None,
        is_shared: bool = False,
    ) -> None:
        named = _as_optimizers(optimizers)
        # By the id of the parameter whose step may change them.
        self._promised = _promised(named, storages) if named and not _is_inside_step() else {}
        self._parameters = frozenset(self._promised)
        self._broken: str | None = None
        deferred = {p.storage for ps in self._promised.values() for p in ps}
        self.copy = HostCopy(storages, deferred, boxes, is_shared)
        if not self.copy.is_copying:
            self._promised = {}
        self._obj = obj if self._promised else None  # to name a tensor by
        if self._promised:
            with _lock:
                _started.append(weakref.ref(self))
                _hook[:] = _hook or [register_optimizer_step_pre_hook(_untraced_hook())]
            weakref.finalize(self, _remove_hook, threading.get_ident()).atexit = False

    def block(self, is_writable: bool = False) -> HostCopy:
        """The complete copy. Raises if what it was copying has changed meanwhile."""
        self.copy.wait()
        if self._promised:
            self._release(self._parameters)
            _remove_hook(None)
        if self._broken:
            raise RuntimeError(
                f"{self._broken} was changed outside step() while a snapshot with overlap= was "
                "copying it, so the snapshot may be wrong and cannot be used. Make the change "
                "after the next step(), or leave out overlap."
            )
        return self.copy

    def before_step(self, parameters: set[int]) -> None:
        """Makes a step on the parameters with these ids wait for the copy, and releases them."""
        if self.copy.is_copying and not self._parameters.isdisjoint(parameters):
            self.copy.hold_back()
        # Views of one storage may share a version counter, which this step is about to change.
        changing = {p.storage for key in parameters for p in self._promised.get(key, ())}
        for key, promised in list(self._promised.items()):
            if key not in parameters and any(p.storage in changing for p in promised):
                self._check(key)
                promised.clear()  # the key stays, so that its own step waits too
        self._release(parameters)

    def _check(self, key: int) -> None:
        """Notes in `_broken` if a parameter or its state has changed outside a step."""
        for promised in self._promised.get(key, [])[:]:
            # A step on another thread releases a tensor before it changes it. So a new version
            # breaks the promise only if the tensor is found to be still promised afterwards.
            if _torch.version_of(promised.tensor) != promised.version and self._promised.get(key):
                shape = f"a tensor of shape {list(promised.tensor.shape)}"
                self._broken = self._broken or path_to(self._obj, promised.storage) or shape

    def _release(self, parameters: Iterable[int]) -> None:
        """Checks the promise for these, which may change from now on.

        The writing thread calls this too, and takes no lock: a signal handler that waits for that
        thread may have interrupted the lock's holder.
        """
        for key in parameters:
            self._check(key)
            self._promised.pop(key, None)
        if not self._promised:
            self._obj = None


def _awaiting_a_step() -> list[Overlap]:
    overlaps = [overlap for ref in _started[:] if (overlap := ref()) and overlap._promised]
    _started[:] = map(weakref.ref, overlaps)
    return overlaps


def _before_step(optimizer: Optimizer, *_: object) -> None:
    with _lock:
        parameters = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for overlap in _awaiting_a_step():
            overlap.before_step(parameters)
        # torch is iterating over its hooks, and tolerates only the last one's removal.
        if _hook and next(reversed(_torch.step_hooks)) == _hook[0].id:
            _remove_hook(threading.get_ident())


@functools.cache
def _untraced_hook() -> Callable[..., None]:
    """The hook in a form that a compiled step runs, and does not trace. Making it imports torch's
    compiler, which takes a second, so that is put off until an optimizer has imported it anyway."""
    reason = "fastmove's overlap= needs a graph break here. Leave out overlap or fullgraph=True."
    return torch.compiler.disable(_before_step, reason=reason)


def _remove_hook(training_thread: int | None) -> None:
    """Removes the hook if no snapshot needs it. The training thread may be in torch's loop over its
    hooks, which a removal upsets if there are others. So another thread leaves that to a step."""
    if not _lock.acquire(blocking=False):
        return
    try:
        is_safe = training_thread == threading.get_ident() or len(_torch.step_hooks) == 1
        if _hook and is_safe and not _awaiting_a_step():
            _hook.pop().remove()
    finally:
        _lock.release()


def _is_inside_step() -> bool:
    """Whether a step is running, as when its closure takes a snapshot. That step is past the hook,
    and would not wait for the copy, so nothing can overlap."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_code is _STEP_CODE for frame in stack)


def _as_optimizers(optimizers: Any) -> list[Optimizer]:
    given = [] if optimizers is None else optimizers
    given = list(given) if isinstance(given, Iterable) else [given]
    for optimizer in given:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"overlap takes one optimizer or several, not {type(optimizer).__name__}"
            )
    return given


def _promised(
    optimizers: list[Optimizer], storages: Sequence[torch.UntypedStorage]
) -> dict[int, list[_Promised]]:
    """By the id of each parameter, its own and its state's tensors among the GPU `storages`. A
    storage counts only if such tensors cover it, since the promise is about nothing else."""
    saved = set(storages)
    found: dict[int, list[_Promised]] = collections.defaultdict(list)
    spans = collections.defaultdict(set)
    for optimizer in optimizers:
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            for tensor, *wrappers in _dense([parameter, optimizer.state.get(parameter)]):
                if (storage := tensor.untyped_storage()) in saved:
                    found[id(parameter)] += [
                        _Promised(t, _torch.version_of(t), storage) for t in (tensor, *wrappers)
                    ]
                    start = int(tensor.storage_offset()) * tensor.element_size()
                    spans[storage].add((start, start + tensor.nbytes))
    covered = {storage for storage, parts in spans.items() if _cover(parts, storage.nbytes())}
    kept = {key: [p for p in ps if p.storage in covered] for key, ps in found.items()}
    return {key: ps for key, ps in kept.items() if ps}


def _dense(values: Iterable[Any]) -> Iterator[tuple[torch.Tensor, ...]]:
    """The GPU tensors without gaps among the values, each followed by the wrappers around it, such
    as a DTensor, which count their versions apart."""
    for value in values:  # a `Search` for each parameter would keep training waiting longer
        if isinstance(value, (dict, list, tuple)):
            yield from _dense(value.values() if isinstance(value, dict) else value)
        elif not isinstance(value, torch.Tensor):
            continue
        elif hasattr(value, "__tensor_flatten__"):
            inner = _dense(getattr(value, name) for name in value.__tensor_flatten__()[0])
            yield from ((*found, value) for found in inner)
        elif value.is_cuda and value.layout is torch.strided and not value.is_inference():
            formats = torch.contiguous_format, torch.channels_last
            if any(value.is_contiguous(memory_format=f) for f in formats):
                yield (value,)


def _cover(spans: set[tuple[int, int]], size: int) -> bool:
    reached = 0
    for start, end in sorted(spans):
        reached = max(reached, end) if start <= reached else reached
    return reached >= size
