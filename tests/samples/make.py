"""Writes the stored samples, on simulated devices so that they hold CUDA tensors:

    python -m tests.cudasim python -m tests.samples.make

A sample is never rewritten, so only missing ones are written. A new format version, or a new name
that pickles can hold, gets a new file. Those called `-v1` are from the first release.

`inline-protocol-2.pkl` and `compact-protocol-2.pkl` hold `state` as `fastmove.pickle.dumps`
wrote it before there were envelopes.

`compiled-torch-*.pkl` take several installations, so they are not made here. By the commit or the
version of fastmove that wrote it under that torch, each has a result of `across_torch.written`.
"""

import io
import operator
import pickle
import threading
import warnings
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import dill
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fastmove

from ..support import SAMPLES, Box, Net
from ..training import SCHEDULERS, Trainer

DEVICE = "cuda:0"


def state(device):
    weight = torch.arange(12.0).reshape(3, 4).to(device)
    return {"weight": weight, "row": weight[1], "step": 7, "device": torch.device(device)}


def everything():
    """Meets most of the state rules."""
    from ..pickling.rules.test_tensors import Tagged, Wrapper

    trainer = Trainer(SCHEDULERS["StepLR"])
    trainer.train(2)
    trainer.optimizer.param_groups[0]["capturable"] = True
    plain = nn.Sequential(parametrizations.weight_norm(nn.Linear(2, 2)))
    plain.append(prune.identity(nn.Linear(2, 2), "weight"))
    tagged = Tagged(torch.ones(2), "")
    tagged.slot = 5
    box = Box(state(DEVICE), trainer=trainer, plain=plain, tagged=tagged, secret=1)
    box.schedule = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda _: 1)
    box.sparse, box.lazy = torch.eye(2).to_sparse(), nn.UninitializedParameter()
    box.nested, box.wrapper = torch.nested.nested_tensor([torch.ones(2)]), Wrapper(torch.ones(1))
    box.typed = tagged._typed_storage()
    box.conv = torch.ao.nn.quantized.Conv2d(1, 1, 1)
    fastmove.transient(box, "secret")
    return box


def steps():
    """A scope's steps, and an fx graph that is saved by its nodes.

    The stored one also has `session.announce`, which is no longer written.
    """
    graph = torch.fx.Graph()
    tripled = graph.call_function(operator.imul, (graph.placeholder("x"), 3))
    graph.output(graph.call_function(torch.ops.aten.neg.default, (tripled,)))
    model = Net()
    model.register_forward_hook(print)
    model.state, model.traced = state(DEVICE), torch.fx.GraphModule(nn.Module(), graph)
    return pickle.dumps([model, Box(model.state["weight"][2])], 4)


def chunks():
    """Storages in chunks, one of which a second root meets again."""
    value = state(DEVICE)
    with mock.patch.multiple("fastmove.mixin.chunks", CHUNK_BYTES=20, LEAST_BYTES=1):
        return pickle.dumps([Box(value), Box(value["weight"][2])], 5)


def failure():
    try:
        fastmove.pickle.dumps({"lock": threading.Lock()})
    except pickle.PicklingError as error:
        return pickle.dumps(error, 4)
    raise AssertionError


def rare():
    """Pickles that name what `everything` does not."""
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(2))], lr=0.5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    scheduler.note = "dropped"
    fastmove.transient(scheduler, "note")
    compiled = torch.compile(nn.ReLU(), backend="eager", dynamic=True)
    return {
        "by value": bytes(ForkingPickler.dumps(fastmove.portable(state(DEVICE)))),
        "dill": fastmove.pickle.dumps(optimizer, pickle_module=dill),
        "compiled": fastmove.pickle.dumps(compiled),
        "marked": (marked := fastmove.pickle.dumps(scheduler)),
        "guarded": pickle.dumps(vars(pickle.loads(marked))["step"].__class__),
        "error": failure(),
        "device class": pickle.dumps(fastmove.pickle.loads(pickle.dumps([torch.device, "cuda"]))),
        "bare storage": fastmove.pickle.dumps(torch.ones(2, dtype=torch.uint8).untyped_storage()),
        "generator": fastmove.pickle.dumps(torch.Generator().manual_seed(5)),
    }


def public():
    """Every public function and class, which a pickle holds by the name of its own module."""
    from fastmove.integrations import distributed, lightning, skorch

    found = [getattr(fastmove, name) for name in fastmove.__all__ if name != "pickle"]
    found += [getattr(fastmove.pickle, name) for name in ["dump", "dumps", "load", "loads"]]
    found += [fastmove.pickle.Pickler, fastmove.pickle.Unpickler]
    return [*found, distributed.SnapshotStager, lightning.CheckpointIO, skorch.RelocatableNet]


def snapshot():
    weight = torch.arange(4.0)
    return fastmove.snapshot({"weight": weight, "view": weight[1:]})


def saved(save, obj, **keywords):
    file = io.BytesIO()
    save(obj, file, **keywords)
    return file.getvalue()


WRITERS = {
    "record-v1.pkl": lambda: fastmove.pickle.dumps(everything(), 4),
    "mixin-v1.pkl": lambda: pickle.dumps(everything(), 4),
    "mixin-steps.pkl": steps,
    "mixin-chunks.pkl": chunks,
    "rare-v1.pkl": lambda: pickle.dumps(rare(), 4),
    "public-v1.pkl": lambda: pickle.dumps(public(), 4),
    "later-names.pkl": lambda: pickle.dumps([pickle.loads(failure()), public()], 4),
    "snapshot-v1.pkl": lambda: pickle.dumps(snapshot(), 4),
    "snapshot-v2.pkl": lambda: pickle.dumps(snapshot(), 4),
    **{
        f"envelope-v1-protocol-{n}.pkl": lambda n=n: fastmove.pickle.dumps(state(DEVICE), n)
        for n in range(4)
    },
    "names-0.2.pkl": lambda: pickle.dumps(public(), 4),
    "checkpoint-v1.pt": lambda: saved(fastmove.save, everything()),
    "state-dict-v1.pt": lambda: saved(fastmove.save, state(DEVICE)),
    "stock.pkl": lambda: pickle.dumps(state(DEVICE), 4),
    "stock.pt": lambda: saved(torch.save, state(DEVICE)),
    "stock-legacy.pt": lambda: saved(
        torch.save, state(DEVICE), _use_new_zipfile_serialization=False
    ),
}


def main():
    warnings.simplefilter("ignore")
    for name, write in WRITERS.items():
        if not (SAMPLES / name).exists():
            (SAMPLES / name).write_bytes(write())


if __name__ == "__main__":
    main()
