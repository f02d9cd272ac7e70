"""Every private name of torch that fastmove uses. tests/compat/test_torch_names.py checks them all.

`_torch.set_conj` is looked up on first use, since a build without CUDA has no CUDA names. Every
supported torch has all the others.
"""

from __future__ import annotations

import pkgutil
from typing import Any

import torch

_REBUILT = "tensor tensor_v2 tensor_v3 parameter parameter_with_state meta_tensor_no_storage"
_SPECIAL = "sparse_tensor nested_tensor wrapper_subclass"

# For each feature, our names for what it needs and their paths below torch. A colon ends the
# name of a module that is no attribute of its package.
NAMES: dict[str, dict[str, str]] = {
    "weights_only=True": {
        "RestrictedUnpickler": "_weights_only_unpickler.Unpickler",
        "allowed_globals": "_weights_only_unpickler._get_allowed_globals",
        "read_global": "_weights_only_unpickler._read_global_instruction",
    },
    "saving such a tensor": {
        **{f"rebuild_{n}": f"_utils._rebuild_{n}" for n in f"{_REBUILT} {_SPECIAL}".split()},
        "rebuild_from_type_v2": "_tensor._rebuild_from_type_v2",
        "reduce_ex_internal": "Tensor._reduce_ex_internal",
        "signs": "_C._get_tensor_metadata",
        "set_obj_state": "_utils._set_obj_state",
        "without_subclasses": "_C.DisableTorchFunctionSubclass",
    },
    "loading such a tensor": {
        "make_subclass": "Tensor._make_subclass",
        "make_wrapper_subclass": "Tensor._make_wrapper_subclass",
        "nested_view_from_buffer": "_nested_view_from_buffer",
        "set_conj": "_C._set_conj",
        "set_neg": "_C._set_neg",
        "check_sparse_tensors": "_utils._validate_loaded_sparse_tensors",
    },
    "preemption with a DataLoader": {
        "set_worker_handlers": "utils.data._utils.signal_handling._set_worker_signal_handlers",
    },
    "filling a meta tensor": {"swap_contents": "_C._swap_tensor_impl"},
    "the warning about gradient hooks": {
        "backward_hooks": "Tensor._backward_hooks",
        "accumulation_hooks": "Tensor._post_accumulate_grad_hooks",
    },
    "placing a stock pickle's tensors": {"load_from_bytes": "storage._load_from_bytes"},
    "following torch's skip_data, fake mode and map_location": {
        "serialization_state": "serialization._serialization_tls",
        "active_fake_mode": "_guards.active_fake_mode",
    },
    "loading from an unknown device": {"packages": "serialization._package_registry"},
    "CUDA": {
        "validate_device": "serialization._validate_device",
        "has_context": "_C._cuda_hasPrimaryContext",
        "current_stream": "_C._cuda_getCurrentRawStream",
    },
    "saving a tensor that was just put on a queue": {
        "sharing": "storage._share_memory_map",
        "sharing_lock": "storage._share_memory_lock",
        "storage_key": "UntypedStorage._cdata.__get__",
    },
    "overlap=": {
        "step_hooks": "optim.optimizer:_global_optimizer_pre_hooks",
        "version_of": "Tensor._version.__get__",
    },
    "loading a parametrized module": {
        "inject_new_class": "nn.utils.parametrize._inject_new_class",
        "inject_property": "nn.utils.parametrize._inject_property",
    },
    "saving weight_norm's hook": {"WrappedHook": "nn.modules.module._WrappedHook"},
    "saving an inverted transform": {
        "InverseTransform": "distributions.transforms._InverseTransform"
    },
    "saving an fx graph": {"qualified_name": "fx.node._get_qualified_name"},
}

# Attributes of torch's objects, which the rules read or match as strings, by their owner.
ATTRIBUTES = {
    "module": "_parameters _buffers _modules _is_full_backward_hook _non_persistent_buffers_set "
    "_version _save_to_state_dict _state_dict_hooks _forward_pre_hooks "
    "_load_from_state_dict _load_state_dict_pre_hooks _load_state_dict_post_hooks "
    "_register_load_state_dict_pre_hook",
    "view": "_base",
    "device module": "_is_in_bad_fork",
    "sparse tensor": "_values",
    "state dict": "_metadata",
    "compiled module": "_orig_mod",
    "checkpointed module": "_checkpoint_wrapped_module",
    "fx module": "_graph _tracer_cls _tracer_extras",
    "fx graph": "_codegen",
    "lazy buffer": "_is_buffer",
    "typed storage": "_untyped_storage",
    "loaded meta storage": "_checkpoint_offset",
    "inverted transform": "_inv",
    "optimizer": "_opt_called _optimizer_step_pre_hooks _optimizer_load_state_dict_pre_hooks",
    "scheduled step": "_wrapped_by_lr_sched",
    "scheduler": "_last_lr _scale_fn_custom",
    "sequential scheduler": "_schedulers _milestones",
    "scaler": "_device _enabled _scale _per_optimizer_states",
}

# The way to FSDP2's unreduced gradients, and FSDP1's wrapper. Only a process group shows them.
FSDP_ATTRIBUTES = (
    "_get_fsdp_state _fsdp_param_group _fsdp_param_groups _unsharded_param _partial_reduce_output"
    " _partial_reduce_output_layout _fsdp_wrapped_module"
)
# Of torchdata's loader, its iterator and its state, which tests/runs/test_loaders.py goes through.
LOADER_ATTRIBUTES = "_get_iterator _iterator _finished _sampler_iter _iterator_finished"
GROUP_ATTRIBUTES = "_get_backend _device_types _timeout"  # the way to a process group's timeout

# Modules and functions that are recognised by name, because importing some of them takes seconds.
DYNAMO = "torch._dynamo.eval_frame"
COMPILE_CONTEXT = "OptimizeContext"
WEIGHT_NORM_HOOK = "weight_norm.<locals>._weight_norm_compat_hook"
PARAMETRIZE = "torch.nn.utils.parametrize"
SERIALIZATION = "torch.serialization"
PACKAGE_EXPORTER = "torch.package.package_exporter"
QUEUE = "torch.multiprocessing.queue"


def look_up(name: str) -> Any:
    """What torch has under one of our names right now."""
    for feature, paths in NAMES.items():
        if path := paths.get(name):
            try:
                return pkgutil.resolve_name(f"torch.{path}" if ":" in path else f"torch:{path}")
            except (AttributeError, ImportError) as error:
                raise RuntimeError(
                    f"fastmove needs torch.{path.replace(':', '.')} for {feature}, and torch "
                    f"{torch.__version__} does not have it. Upgrade fastmove, or use another "
                    "version of torch."
                ) from error
    raise AttributeError(name)


def __getattr__(name: str) -> Any:
    return globals().setdefault(name, look_up(name))


def replace(name: str, value: object) -> None:
    """Gives torch another object under one of these names, which only `look_up` will see."""
    (path,) = (paths[name] for paths in NAMES.values() if name in paths)
    owner, _, attribute = path.rpartition(".")
    setattr(pkgutil.resolve_name(f"torch:{owner}"), attribute, value)
