"""Decodes pickled torch tensors and NumPy arrays into their storage, dtype, shape and strides."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gradtool.dtypes import DTYPES, F32, U8, DType
from gradtool.formats import limits
from gradtool.formats.header import Shape
from gradtool.formats.pickles import DICT, PERSISTENT, Node, PickleError

# These dtypes can be listed, but not measured or converted.
_UNMEASURED = [DType("C128", 128, "opaque", "complex128"), DType("C32", 32, "opaque", "complex32")]
_TORCH_TYPES = {f"torch.{dtype.torch_name}": dtype for dtype in (*DTYPES.values(), *_UNMEASURED)}
_STORAGE_TYPES = {
    f"{name}Storage": _TORCH_TYPES[f"torch.{torch_name}"]
    for name, torch_name in {
        "Double": "float64",
        "Float": "float32",
        "Half": "float16",
        "BFloat16": "bfloat16",
        "Long": "int64",
        "Int": "int32",
        "Short": "int16",
        "Char": "int8",
        "Byte": "uint8",
        "Bool": "bool",
        "ComplexDouble": "complex128",
        "ComplexFloat": "complex64",
        "QInt8": "int8",
        "QUInt8": "uint8",
        "QInt32": "int32",
    }.items()
}
_DENSE_TENSORS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_PARAMETERS = ("_rebuild_parameter", "_rebuild_parameter_with_state")
_WRAPPERS = (*_PARAMETERS, "_rebuild_device_tensor_from_cpu_tensor")
_MAX_WRAPPERS = 8
_NUMPY_TYPES = {"b1": DTYPES["BOOL"], "c8": DTYPES["C64"]} | {
    f"{name[0].lower()}{dtype.bits // 8}": dtype
    for name, dtype in DTYPES.items()
    if name[0] in "FIU" and name[1:] in ("8", "16", "32", "64")
}


class Storage(NamedTuple):
    key: str
    dtype: DType
    nbytes: int
    data: bytes | None = None  # only for a NumPy array, whose bytes are inside the pickle


class View(NamedTuple):
    """A strided tensor over a storage. `sizes` is in torch's elements, each of which packs two values for F4."""

    storage: Storage
    dtype: DType
    offset: int
    sizes: Shape
    strides: Shape
    conjugated: bool = False
    negated: bool = False

    @property
    def item_bytes(self) -> int:
        return self.dtype.nbytes(1)

    @property
    def shape(self) -> Shape:
        if self.dtype.bits == 4:
            return (*self.sizes[:-1], 2 * self.sizes[-1]) if self.sizes else (2,)
        return self.sizes

    @property
    def is_row_major(self) -> bool:
        expected = 1
        for size, stride in zip(self.sizes[::-1], self.strides[::-1], strict=True):
            if size > 1 and stride != expected:
                return 0 in self.sizes
            expected *= size
        return True


class EncodedTensor(NamedTuple):
    """A sparse or quantized tensor, whose dense values must be computed from its parts."""

    scheme: str  # torch's name for the layout or the quantization
    dtype: DType
    shape: Shape
    parts: tuple[View | float, ...]


PickledTensor = View | EncodedTensor


def torch_function(node: Node) -> str:
    """The name of the torch function that unpickling would call for this node, or "" if it is not torch's."""
    return node.name.rpartition(".")[2] if node.name.startswith("torch.") and node.arguments else ""


def decode_tensor(node: object) -> PickledTensor | None:
    """Decodes a node as a tensor. None for any other object, and for a tensor without data (a meta tensor)."""
    try:
        for _ in range(_MAX_WRAPPERS):
            function = torch_function(node) if type(node) is Node else ""
            arguments: Any = getattr(node, "arguments", None)
            if function in _DENSE_TENSORS:
                return _view(function, arguments)
            if function == "_rebuild_sparse_tensor":
                return _sparse(*arguments)
            if function == "_rebuild_qtensor":
                return _quantized(arguments)
            if function in _WRAPPERS:
                node = arguments[0]
            elif function.startswith("_rebuild_from_type"):  # a subclass, or a tensor with attributes
                node = Node(arguments[0].name, arguments[2])
                if arguments[1].name.endswith(".DTensor"):
                    node = object_attributes(arguments[3]).get("_local_tensor")
            elif type(node) is Node and is_array(node):
                return _array(node)
            else:
                break
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        raise error if isinstance(error, PickleError) else PickleError("has a damaged tensor") from None
    return None


def object_attributes(state: object) -> dict[str, Any]:
    """An object's `__dict__` and `__slots__`, which are pickled as one dict or as a pair of them."""
    parts = state if type(state) is tuple and len(state) == 2 else (state,)
    if not all(part is None or (type(part) is Node and part.name == DICT) for part in parts):
        return {}
    return {key: value for part in parts if type(part) is Node for key, value in part.fields().items()}


def tensor_attributes(node: Node) -> dict[str, Any]:
    """The Python attributes set on a tensor, such as a parameter's `main_grad`."""
    has_state = torch_function(node).startswith(("_rebuild_from_type", "_rebuild_parameter_with_state"))
    if not has_state or type(node.arguments) is not tuple:
        return {}
    return object_attributes(node.arguments[-1])


def global_shape(node: Node) -> Shape | None:
    """A DTensor's global shape. None for any other tensor."""
    match node.arguments:
        case (Node() as parameter, *_) if torch_function(node) in _PARAMETERS:
            node = parameter
    match node.arguments:
        case (_, Node(name=name), (_, _, shape, *_), _) if name.endswith(".DTensor"):
            return decode_shape(shape)
    return None


def is_array(node: Node) -> bool:
    """Whether the node is a numeric NumPy array."""
    match _array_parts(node):
        case (_, Node(arguments=(str(code), *_)), _, _):
            return code.startswith(tuple("biufc"))
    return False


def _array_parts(node: Node) -> tuple[Any, ...]:
    """A NumPy array's data, dtype, shape and memory order. Empty if the node is not an array."""
    match node:
        case Node(state=(_, shape, dtype, is_fortran, data)) if node.name.endswith("multiarray._reconstruct"):
            return data, dtype, shape, "F" if is_fortran else "C"
        case Node(arguments=(data, dtype, shape, order, *_)) if node.name.endswith("numeric._frombuffer"):
            return data, dtype, shape, order
    return ()


def _array(node: Node) -> View | None:
    data, described, shape, order = _array_parts(node)
    dtype, sizes = _NUMPY_TYPES.get(described.arguments[0]), decode_shape(shape)
    if type(data) is Node:  # protocol 2 has no bytes, and writes them as text
        data = "".join(data.arguments[:1]).encode("latin1")  # type: ignore[index]
    if dtype is None or described.state[1] == ">" or order not in ("C", "F") or type(data) is not bytes:
        return None
    if len(data) != dtype.nbytes(math.prod(sizes)):
        raise PickleError("has a damaged array")
    strides = [math.prod(sizes[axis + 1 :] if order == "C" else sizes[:axis]) for axis in range(len(sizes))]
    return View(Storage(f"array {id(node)}", dtype, len(data), data), dtype, 0, sizes, tuple(strides))


def views_of(tensor: PickledTensor) -> list[View]:
    """The tensor's views whose storage is saved outside the pickle."""
    parts = (tensor,) if isinstance(tensor, View) else tensor.parts
    return [part for part in parts if isinstance(part, View) and part.storage.data is None]


def is_trainable(node: Node) -> bool:
    """Whether the node is a Parameter, or a tensor with `requires_grad`."""
    arguments = node.arguments if type(node.arguments) is tuple else ()
    return torch_function(node) in _PARAMETERS or (
        torch_function(node) in _DENSE_TENSORS and arguments[4:5] == (True,)
    )


def decode_storage(node: object) -> Storage | None:
    match node:
        case Node(maker=str(maker), arguments=("storage", Node() as kind, str(key), _, int(numel), *_)) if (
            maker == PERSISTENT and numel >= 0
        ):
            dtype = _STORAGE_TYPES.get(kind.name.rpartition(".")[2], U8)
            return Storage(key, dtype, dtype.nbytes(numel))
    return None


def decode_shape(value: object) -> Shape:
    """Validates a pickled shape, and returns it as a tuple."""
    if type(value) is Node and value.name == "torch.Size" and type(value.arguments) is tuple:
        value = value.arguments[0] if value.arguments else None
    if not isinstance(value, tuple | list) or len(value) > limits.RANK:
        raise PickleError(f"has a shape that is damaged, or of over {limits.RANK} dimensions")
    if not all(type(size) is int and 0 <= size < 1 << 63 for size in value):
        raise PickleError("has a shape with a negative or non-integer size")
    return tuple(value)


def decode_dtype(node: Node) -> DType:
    return _TORCH_TYPES.get(node.name) or DType(node.name[:40].removeprefix("torch."), 8, "opaque", None)


def _view(function: str, arguments: tuple[Any, ...]) -> View:
    storage = decode_storage(arguments[0])
    (offset,), sizes, strides = (
        decode_shape(arguments[1:2]),
        decode_shape(arguments[2]),
        decode_shape(arguments[3]),
    )
    if storage is None:
        raise PickleError("has a tensor with no storage")
    dtype = decode_dtype(arguments[6]) if function.endswith("v3") else storage.dtype
    flags = arguments[-1].fields() if type(arguments[-1]) is Node else {}
    view = View(storage, dtype, offset, sizes, strides, flags.get("conj") is True, flags.get("neg") is True)
    last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if math.prod(sizes) and (last + 1) * view.item_bytes > storage.nbytes:
        raise PickleError("has a tensor that reaches past its storage")
    if math.prod(filter(None, sizes)) >= 1 << 63:
        raise PickleError("has a shape too large to count")
    return view


def _part(node: object) -> View:
    # Avoids `decode_tensor`, which a hostile pickle could drive into endless recursion.
    if type(node) is not Node or torch_function(node) not in _DENSE_TENSORS:
        raise PickleError("has a damaged tensor")
    return _view(torch_function(node), tuple(node.arguments))  # type: ignore[arg-type]


def _sparse(layout: Any, data: tuple[Any, ...]) -> EncodedTensor:
    scheme = "".join(layout.arguments)
    count = 2 if scheme == "torch.sparse_coo" else 3
    parts = tuple(map(_part, data[:count]))
    return EncodedTensor(scheme.removeprefix("torch."), parts[-1].dtype, decode_shape(data[count]), parts)


def _quantized(arguments: tuple[Any, ...]) -> EncodedTensor:
    codes, (_, *settings) = _view("", arguments[:4]), arguments[4]
    parts = tuple(part if type(part) in (int, float) else _part(part) for part in settings[:3])
    return EncodedTensor("quantized", F32, codes.shape, (codes, *parts))
