"""Writes the stored samples, on simulated devices so that they hold CUDA tensors:

    python -m tests.cudasim python -m tests.samples.make

A sample is never rewritten. A new format version gets new files.
"""

import io
import operator
import pickle
import warnings
from unittest import mock

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fastmove

from ..support import SAMPLES, Box, Net
from ..training import SCHEDULERS, Trainer


def state(device):
    weight = torch.arange(12.0).reshape(3, 4).to(device)
    return {"weight": weight, "row": weight[1], "step": 7, "device": torch.device(device)}


def everything():
    """Names each function that fastmove's pickles can name."""
    from ..test_tensors import Tagged, Wrapper

    trainer = Trainer(SCHEDULERS["StepLR"])
    trainer.train(2)
    trainer.optimizer.param_groups[0]["capturable"] = True
    plain = nn.Sequential(parametrizations.weight_norm(nn.Linear(2, 2)))
    plain.append(prune.identity(nn.Linear(2, 2), "weight"))
    tagged = Tagged(torch.ones(2), "")
    tagged.slot = 5
    box = Box(state("cuda:0"), trainer=trainer, plain=plain, tagged=tagged, secret=1)
    box.schedule = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda _: 1)
    box.sparse, box.lazy = torch.eye(2).to_sparse(), nn.UninitializedParameter()
    box.nested, box.wrapper = torch.nested.nested_tensor([torch.ones(2)]), Wrapper(torch.ones(1))
    box.typed = tagged._typed_storage()
    box.conv = torch.ao.nn.quantized.Conv2d(1, 1, 1)
    fastmove.transient(box, "secret")
    return box


def steps():
    """A scope's steps, a storage that is announced, and an fx graph that is saved by its nodes."""
    graph = torch.fx.Graph()
    tripled = graph.call_function(operator.imul, (graph.placeholder("x"), 3))
    graph.output(graph.call_function(torch.ops.aten.neg.default, (tripled,)))
    model = Net()
    model.register_forward_hook(print)
    model.state, model.traced = state("cuda:0"), torch.fx.GraphModule(nn.Module(), graph)
    with mock.patch("fastmove.graph.stream.SMALL_BYTES", 0):
        return pickle.dumps([model, Box(model.state["weight"][2])], 4)


def saved(save, obj, **keywords):
    file = io.BytesIO()
    save(obj, file, **keywords)
    return file.getvalue()


def main():
    warnings.simplefilter("ignore")
    samples = {
        "record-v1.pkl": fastmove.pickle.dumps(everything(), 4),
        "mixin-v1.pkl": pickle.dumps(everything(), 4),
        "mixin-steps.pkl": steps(),
        "checkpoint-v1.pt": saved(fastmove.save, everything()),
        "state-dict-v1.pt": saved(fastmove.save, state("cuda:0")),
        "stock.pkl": pickle.dumps(state("cuda:0"), 4),
        "stock.pt": saved(torch.save, state("cuda:0")),
        "stock-legacy.pt": saved(torch.save, state("cuda:0"), _use_new_zipfile_serialization=False),
    }
    for name, data in samples.items():
        if not (SAMPLES / name).exists():
            (SAMPLES / name).write_bytes(data)


if __name__ == "__main__":
    main()
