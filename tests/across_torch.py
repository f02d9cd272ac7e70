"""An object for each state rule, to be written under one version of torch and used under another.

    python -m tests.across_torch write FILE
    other/bin/python -m tests.across_torch read FILE

It needs no test package, since CI runs it in a bare environment. Stock pickle takes part only for
comparison: a failure of fastmove's says whether stock's copy works.
"""

import functools
import io
import operator
import pickle
import sys
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import swa_utils

import fastmove

from .training import SCHEDULERS, Trainer

INPUT = torch.linspace(-1, 1, 8).reshape(2, 4)


def forward(module):
    return module(INPUT.clone()).tolist()


def values(tensor):
    if tensor.is_nested:
        return [part.tolist() for part in tensor.unbind()]
    return (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).tolist()


def doubled(module, inputs, output):
    return output * 2


def hooked(module):
    module.register_forward_hook(doubled)
    return module


def compiled(**options):
    return hooked(torch.compile(nn.Sequential(nn.Linear(4, 2)), **options))


def compile_settings(module):
    return [module.dynamo_ctx.fullgraph, module.dynamo_ctx._dynamic is True]


def run_compiled(module):
    torch.compiler.reset()  # or code that was compiled for an earlier copy would serve
    return [compile_settings(module), forward(module)]


def traced():
    graph = torch.fx.Graph()
    tripled = graph.call_function(operator.imul, (graph.placeholder("x"), 3))
    graph.output(graph.call_function(torch.ops.aten.neg.default, (tripled,)))
    return torch.fx.GraphModule(nn.Module(), graph)


def first_doubled(pair):
    return pair["first"].mul(2)


def traced_with_pytree():
    """Its graph has a code generator of one of torch's private classes."""
    arguments = {"pair": {"first": torch.fx.PH, "second": torch.fx.PH}}
    return hooked(torch.fx.symbolic_trace(first_doubled, arguments))


def averaged():
    ema = swa_utils.get_ema_multi_avg_fn(0.5)
    return swa_utils.AveragedModel(nn.Linear(4, 2, bias=False), multi_avg_fn=ema)


def average_more(model):
    other = nn.Linear(4, 2, bias=False)
    for value in (1, 3):
        nn.init.constant_(other.weight, value)
        model.update_parameters(other)
    return forward(model)


def quantized(tensor):
    return torch.quantize_per_tensor(tensor, 0.1, 10, torch.quint8)


def trainer(schedule):
    result = Trainer(schedule)
    result.train(2)
    return result


def optimizer(cls):
    result = cls([nn.Parameter(INPUT.clone())])
    step(result)
    return result


def step(optimizer):
    (weight,) = optimizer.param_groups[0]["params"]

    def closure():
        weight.grad = 2 * weight.detach()
        return weight.detach().square().sum()

    optimizer.step(closure)
    return weight.tolist()


OPTIMIZERS = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax LBFGS NAdam RAdam RMSprop Rprop SGD"

# By name: what makes the object, and what uses it and returns numbers.
CASES = {
    "compiled": (lambda: compiled(backend="eager"), run_compiled),
    "compiled whole": (
        lambda: compiled(backend="eager", fullgraph=True, dynamic=True),
        run_compiled,
    ),
    # Not run, because inductor takes many seconds and a C++ compiler.
    "compiled by inductor": (lambda: compiled(mode="reduce-overhead"), compile_settings),
    "hooks": (lambda: hooked(nn.Linear(4, 2)), forward),
    "pruned": (lambda: prune.l1_unstructured(nn.Linear(4, 2), "weight", 0.5), forward),
    "weight_norm": (lambda: parametrizations.weight_norm(nn.Linear(4, 2)), forward),
    "spectral_norm": (lambda: parametrizations.spectral_norm(nn.Linear(4, 2)), forward),
    "orthogonal": (lambda: parametrizations.orthogonal(nn.Linear(4, 2)), forward),
    "fx by source": (lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 2))), forward),
    "fx by nodes": (traced, forward),
    "fx with a pytree": (traced_with_pytree, lambda f: f({"first": INPUT, "second": 0}).tolist()),
    "averaged": (averaged, average_more),
    "lazy": (lambda: nn.LazyBatchNorm1d(), forward),
    "quantized module": (
        lambda: torch.ao.nn.quantized.Conv1d(2, 1, 1),
        lambda module: values(module(quantized(INPUT[None]))),
    ),
    "quantized": (lambda: quantized(INPUT), values),
    "sparse": (INPUT.to_sparse, values),
    "compressed": (INPUT.to_sparse_csr, values),
    "nested": (lambda: torch.nested.nested_tensor([INPUT, INPUT[:1]]), values),
    "jagged": (lambda: torch.nested.nested_tensor([INPUT, INPUT[:1]], layout=torch.jagged), values),
    "inverse": (lambda: torch.distributions.ExpTransform().inv, lambda f: f(INPUT + 2).tolist()),
    **{
        name: (functools.partial(optimizer, getattr(torch.optim, name)), step)
        for name in OPTIMIZERS.split()
    },
    # Each has a scaler and a generator too.
    **{
        name: (functools.partial(trainer, schedule), lambda trainer: trainer.train(3))
        for name, schedule in SCHEDULERS.items()
    },
}


def saved(obj):
    file = io.BytesIO()
    fastmove.save(obj, file)
    return file.getvalue()


def stock_dumps(obj):
    """Without the mixin, which a trainer has."""
    return pickle.dumps((vars(obj),) if isinstance(obj, Trainer) else obj)


def stock_loads(data):
    obj = pickle.loads(data)
    if type(obj) is tuple:
        (attributes,), obj = obj, Trainer.__new__(Trainer)
        vars(obj).update(attributes)
    return obj


ROUTES = {
    "record": (fastmove.pickle.dumps, fastmove.pickle.loads),
    "inline": (lambda obj: pickle.dumps(fastmove.portable(obj)), pickle.loads),
    "zip": (saved, lambda data: fastmove.load(io.BytesIO(data), weights_only=False)),
    "stock": (stock_dumps, stock_loads),
}


def written(names=CASES, routes=ROUTES):
    """For each case, what using the object gave, and its copy by each route."""
    rows = {}
    for name in names:
        torch.manual_seed(0)
        make, use = CASES[name]
        obj, copies = make(), {}
        for route in routes:
            try:
                copies[route] = ROUTES[route][0](obj)
            except Exception:
                if route != "stock":
                    raise
        rows[name] = use(obj), copies
    return rows


def failures(rows):
    """A line for each of fastmove's copies that does not load, or does not act as its original."""
    lines = []
    for name, (expected, copies) in rows.items():
        errors = {}
        for route, data in copies.items():
            try:
                actual = CASES[name][1](ROUTES[route][1](data))
                torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
            except Exception as error:
                errors[route] = repr(error)
        stock = errors.pop("stock", "it works" if "stock" in copies else "not written")
        lines += [f"{name}, {route}: {error} (stock: {stock})" for route, error in errors.items()]
    return lines


def main(job, path):
    warnings.simplefilter("ignore")  # torch's, about prototypes
    if job == "write":
        Path(path).write_bytes(pickle.dumps((str(torch.__version__), written())))
        return
    version, rows = pickle.loads(Path(path).read_bytes())
    if lines := failures(rows):
        sys.exit("\n".join([f"From torch {version} to {torch.__version__}:", *lines]))
    print(f"{len(rows)} objects from torch {version} work on {torch.__version__}")


if __name__ == "__main__":
    from . import across_torch  # so that pickles name this module, and not __main__

    across_torch.main(*sys.argv[1:])
