"""Taking the prefixes of `torch.compile` and DDP out of an export's names.

`from_pretrained` finds no weight under such a name, and leaves it random. `_orig_mod` is always a
wrapper's. A model may call a submodule `module` itself, so that goes only where it begins every key
of a state dict. Where it may be either, it stays, with a warning.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from ...into.renames import prefixes

_COMPILED, _PARALLEL = "_orig_mod", "module"
_COUNTER = "n_averaged"  # all that an AveragedModel has beside its `module`


def asks_for_wrapper(old: str, new: str) -> bool:
    """Whether `--rename OLD=NEW` wants a wrapper's name in the result: NEW ends in one, or adds it.
    One that is only on the way to a layer, as in `module.fc.=module.head.`, does not count."""
    names = new.rstrip(".").split(".")
    return not {_COMPILED, _PARALLEL}.isdisjoint({names[-1], *set(names) - set(old.split("."))})


def plain_names(dicts: Mapping[str, list[str]]) -> tuple[dict[str, str], list[str]]:
    """From each name to its plain one, and what to tell the user. `dicts` has the keys of each
    state dict, by what comes before them in a name."""
    names = {
        start + key: start + plain
        for start, keys in dicts.items()
        for key, plain in zip(keys, _plain_keys(keys))
    }
    changed = [name for name, plain in names.items() if plain != name]
    if not changed:
        return {}, list(_doubts(names))
    if len(set(names.values())) < len(names):
        return {}, [
            f"kept the wrapper's prefix in names such as {changed[0]!r}, because two tensors would "
            "get one name. from_pretrained will not find these: pick one model with --select."
        ]
    said = (
        f"dropped the prefixes of torch.compile and DDP from {len(changed):,} of the names, so "
        f"{changed[0]!r} is now {names[changed[0]]!r}."
    )
    return names, [said, *_doubts(names.values())]


def _plain_keys(keys: list[str]) -> list[str]:
    plain = []
    for key in keys:
        *modules, last = key.split(".")
        plain.append(".".join([*(name for name in modules if name != _COMPILED), last]))
    while all(key.startswith(f"{_PARALLEL}.") for key in plain):
        plain = [key.removeprefix(f"{_PARALLEL}.") for key in plain]
    return plain


def _doubts(names: Collection[str]) -> Iterator[str]:
    """For the first parent that has nothing but a `module`, as a wrapper does."""
    children: dict[str, set[str]] = {}
    for name in (name for name in names if f".{_PARALLEL}." in f".{name}"):
        children |= {p: set() for p in prefixes(name) if name.startswith(f"{_PARALLEL}.", len(p))}
    for name in names if children else ():
        for parent in filter(children.__contains__, prefixes(name)):
            children[parent].add(name[len(parent) :].partition(".")[0])
    for parent, own in children.items():
        if own <= {_PARALLEL, _COUNTER}:
            owner = "an AveragedModel's" if _COUNTER in own else "DDP's or the model's own"
            yield (
                f"kept the prefix {parent + _PARALLEL + '.'!r}, which may be {owner}. To export "
                f"what it wraps, add --select {parent}{_PARALLEL}, or use --rename."
            )
            return
