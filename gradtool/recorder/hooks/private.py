"""Access to torch's private names.

If this torch lacks one, the feature that needs it is switched off: `lacking` maps that consequence to the name.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import suppress
from functools import cache
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

TAPE, REPLAY = "no batch is saved and no step is replayed", "no step is replayed"
_SHARDING = ("torch.distributed.fsdp.", "torch.distributed._composable.fsdp.", "deepspeed.")
CROSS_ENTROPY = "torch._C._nn:cross_entropy_loss"
lacking: dict[str, str] = {}
BatchNorm, Dropout = nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd


def _find(path: str, part: str, fallback: Any = lambda *_: 0) -> Any:
    try:
        return resolve_name(path)
    except (ImportError, AttributeError):
        lacking.setdefault(part, path.replace(":", "."))
        return fallback


_find("torch.nn:Module._call_impl", TAPE)
function_modes = _find("torch._C:_len_torch_function_stack", TAPE)
pop_function_mode = _find("torch._C:_pop_torch_function_stack", TAPE)
push_function_mode = _find("torch._C:_push_on_torch_function_stack", TAPE)
DeviceContext = _find("torch.utils._device:DeviceContext", TAPE)
dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", TAPE)
is_under_torch_func = _find("torch._C:_are_functorch_transforms_active", TAPE)
is_jit_tracing = _find("torch._C:_is_tracing", TAPE)
is_any_autocast_enabled = _find("torch._C:_is_any_autocast_enabled", TAPE)
graph_task = _find("torch._C:_current_graph_task_id", TAPE, lambda: -1)
_custom_device = _find("torch._C:_get_privateuse1_backend_name", TAPE, lambda: "")
compile_context = _find("torch._guards:CompileContext.try_get", TAPE)

TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode", REPLAY, object)
next_node_number = _find("torch._C:_autograd._get_sequence_nr", REPLAY)
current_node = _find("torch._C:_current_autograd_node", REPLAY)


def load_dynamo() -> tuple[Callable[[Any], None], dict[int, Any]]:
    """Returns dynamo's `skip_code` and the backends in use. It takes seconds, so call it only when recording."""
    return (
        _find("torch._dynamo.eval_frame:skip_code", TAPE),
        _find("torch._dynamo.eval_frame:cached_backends", TAPE, {}),
    )


def has_compiled() -> bool:
    """Whether dynamo has compiled any frame yet."""
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", True))


def accelerators() -> dict[str, Any]:
    """The module of each device type in use, such as `torch.cuda`. It initializes no device."""
    return {kind: module for kind, module in _device_modules(_custom_device()) if module.is_initialized()}


@cache
def _device_modules(custom: str) -> list[tuple[str, Any]]:
    found = [(kind, getattr(torch, kind, None)) for kind in ("cuda", "xpu", custom)]
    return [(kind, module) for kind, module in found if hasattr(module, "is_initialized")]


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, during which nothing may wait for the device."""
    return any(getattr(module, "is_current_stream_capturing", bool)() for module in accelerators().values())


def version_of(tensor: Tensor) -> int:
    """The tensor's version counter, which grows with each in-place operation."""
    # FSDP2 writes to a DTensor's local tensor, and autograd to the DTensor. Each has its own counter.
    part = None if type(tensor) is Tensor else getattr(tensor, "_local_tensor", None)
    return (0 if tensor.is_inference() else tensor._version) + (0 if part is None else version_of(part))


def node_number(node: Any) -> int:
    """An autograd node's sequence number, which grows through the forward pass."""
    return int(node._sequence_nr())


def schema_of(operation: Any) -> Any:
    """An operator's schema. None for a higher-order operator, such as flex_attention."""
    return getattr(operation, "_schema", None)


def as_parameter(values: Tensor, like: nn.Parameter) -> Tensor:
    """Wraps the values in the parameter class of `like`, without calling its constructor."""
    return Tensor._make_subclass(type(like), values, False)


def gradient_hooks(tensor: Tensor) -> Iterable[Any]:
    return (tensor._backward_hooks or {}).values()


def parameters_of(module: nn.Module) -> MutableMapping[str, Any]:
    """The module's own mutable table of parameters. A script module's has `items` and `values`, but no `get`."""
    return module._parameters


def buffers_of(module: nn.Module) -> MutableMapping[str, Any]:
    return module._buffers


def children_of(module: nn.Module) -> MutableMapping[str, Any]:
    return module._modules


def is_constructed(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def is_compiled(module_type: type) -> bool:
    return module_type.__name__ == "OptimizedModule"


def compiled_child(module: Any) -> nn.Module | None:
    """The original module inside a `torch.compile` wrapper, or None for any other module."""
    return module._orig_mod if is_compiled(type(module)) else None


def uncompile(module: nn.Module) -> None:
    """Undoes `Module.compile`, since torch 2.4 has no switch to run a compiled module eagerly."""
    vars(module).pop("_compiled_call_impl", None)


def is_fsdp1(module: nn.Module) -> bool:
    return "_fsdp_wrapped_module" in module._modules


def sharding_hooks(module: nn.Module) -> list[tuple[dict[int, Any], int]]:
    """The forward hooks with which FSDP2 and DeepSpeed gather weights, each as its table and key."""
    return [
        (table, key)
        for table in (module._forward_pre_hooks, module._forward_hooks)
        for key, hook in table.items()
        if str(getattr(hook, "__module__", None)).startswith(_SHARDING)
    ]


def local_part(tensor: Any) -> Tensor:
    """The local tensor of a DTensor or of an async collective. Unlike `to_local`, it adds no autograd node."""
    part = getattr(tensor, "_local_tensor", tensor)
    return part.wait() if type(part).__name__ == "AsyncCollectiveTensor" else part  # type: ignore[no-any-return]


def wait_for(result: Any) -> None:
    """Waits until a collective has written its result."""
    for member in result if isinstance(result, list | tuple) else [result]:
        if isinstance(member, torch.ScriptObject):
            torch.distributed.Work.unbox(member).wait()
        elif isinstance(member, Tensor):
            torch.ops._c10d_functional.wait_tensor(member)


class DTensorModes(NamedTuple):
    """The global DTensor state that `loss_parallel()` and `implicit_replication()` set."""

    dispatcher: Any
    handlers: dict[Any, Any]
    replicates: bool

    @classmethod
    def now(cls) -> DTensorModes | None:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return None
        api = sys.modules.get("torch.distributed.tensor._api") or sys.modules.get(
            "torch.distributed._tensor.api"
        )
        return cls.of(api.DTensor._op_dispatcher) if api else None

    @classmethod
    def of(cls, dispatcher: Any) -> DTensorModes:
        return cls(dispatcher, dict(dispatcher._custom_op_handlers), dispatcher._allow_implicit_replication)

    def restore(self) -> None:
        self.dispatcher._custom_op_handlers.clear()
        self.dispatcher._custom_op_handlers.update(self.handlers)
        self.dispatcher._allow_implicit_replication = self.replicates


def is_faking() -> bool:
    """Whether FakeTensorMode is on, as when DTensor infers a result's shape."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def lightning_step(trainer: Any) -> int:
    """The step that Lightning's loggers use: batches that ended in an update. `global_step` counts each optimizer."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def shape_of(node: Any) -> torch.Size:
    """The shape of the first output of an autograd node's operation. torch 2.4 always gives a scalar's shape."""
    return torch.Size(node._input_metadata[0].shape if hasattr(node, "_input_metadata") else ())


def saved_by(node: Any, name: str) -> Any:
    """A value that an autograd node has saved. None if unpacking would run a hook, as under checkpointing."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is not None and getattr(raw, "unpack_hook", True) is not None:
        return None
    with suppress(RuntimeError):  # modified in place, which the backward pass will report
        return getattr(node, f"_saved_{name}")
    return None


class LoaderState(NamedTuple):
    position: int  # of the batch that was yielded last, from 1
    workers: int
    batch_sampler: Any


def loader_state(iterator: Any) -> LoaderState:
    return LoaderState(iterator._num_yielded, iterator._num_workers, iterator._index_sampler)
