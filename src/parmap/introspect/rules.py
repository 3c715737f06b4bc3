"""Which rule visits which class. A new kind of object is one line in `_RULES`.

Arrays, tensors and tokenizers have their rules here, as their pickled state is costly or changes with use.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from parmap.introspect import definitions, objects
from parmap.introspect.findings import Edge
from parmap.introspect.plain import CONTAINERS
from parmap.introspect.resources import resource_kind
from parmap.introspect.visit import Rule, Visit

_BLOCK_BYTES = 1 << 24


def array_rule(visit: Visit, array: Any) -> Sequence[Edge]:
    numpy = sys.modules["numpy"]
    kind = type(array)
    edges: list[Edge] = [("", None, kind)]
    if kind is not numpy.memmap:
        edges += [(".{}", name, value) for name, value in getattr(array, "__dict__", {}).items()]
    data = numpy.ndarray.view(array, numpy.ndarray)
    visit.note(repr(data.dtype), data.dtype.str, data.shape)
    if data.dtype.hasobject:
        return [*edges, ("", "items", data.reshape(-1)[: visit.sample].tolist())]
    if visit.digest and data.nbytes:
        flat = data.reshape(-1) if data.flags.c_contiguous else data.flat
        step = max(1, _BLOCK_BYTES // data.itemsize)
        for start in range(0, data.size, step):
            visit.note_bytes(flat[start : start + step].view(numpy.uint8))
    return edges


def scalar_rule(visit: Visit, scalar: Any) -> Sequence[Edge]:
    if scalar.dtype.kind == "V":
        return objects.instance_rule(visit, scalar)
    if visit.digest:
        visit.note(scalar.dtype.str, scalar.tobytes())
    return [("", None, type(scalar))]


def tensor_rule(visit: Visit, tensor: Any) -> Sequence[Edge]:
    edges: list[Edge] = [("", None, type(tensor))]
    visit.owned = False
    if not visit.digest:
        return edges
    torch = sys.modules["torch"]
    edges += [(".{}", name, value) for name, value in vars(tensor).items()]
    if tensor.is_nested:
        return [*edges, ("", "tensors", tensor.unbind())]
    visit.note(str(tensor.dtype), tuple(tensor.shape), str(tensor.layout), tensor.device.type, tensor.requires_grad)
    if tensor.is_meta:
        return edges
    data = tensor.detach()
    if data.layout is not torch.strided:
        data = data.to_sparse_coo().coalesce()
        return [*edges, ("", "indices", data.indices()), ("", "values", data.values())]
    if data.is_quantized:
        return [*edges, ("", "integers", data.int_repr()), ("", "values", data.dequantize())]
    data = data.cpu().resolve_conj().resolve_neg().contiguous()
    if size := data.numel() * data.element_size():
        import ctypes

        if not data.data_ptr():
            raise ValueError("its data is not in memory")
        # `numpy()` would forbid resizing the user's tensor from then on, and knows no bfloat16.
        visit.note_bytes((ctypes.c_char * size).from_address(data.data_ptr()))
    return edges


def torch_module_rule(visit: Visit, module: Any) -> Sequence[Edge]:
    """transformers adds hooks to a model at the first call that asks for hidden states, and they change no result."""
    state = vars(module)
    ignored = {name for name, value in state.items() if "_hooks" in name and name[0] == "_" and not value}
    edges = [
        *objects.instance_rule(visit, module, ignored={*ignored, "_forward_hooks", "_output_capturing_hooks_installed"})
    ]
    for hook in state.get("_forward_hooks", {}).values():
        if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
            edges.append(("a forward hook", None, hook))
    return edges


def rust_tokenizer_rule(visit: Visit, tokenizer: Any) -> Sequence[Edge]:
    """A `tokenizers.Tokenizer` used directly keeps the padding and truncation that the user gave it."""
    if visit.digest:
        visit.note_bytes(tokenizer.to_str().encode())
        visit.note(tokenizer.encode_special_tokens)
    return [("", None, type(tokenizer))]


def tokenizer_rule(visit: Visit, tokenizer: Any) -> Sequence[Edge]:
    """A tokenizer of transformers sets its backend's padding and truncation anew in each call."""
    backend: Any = vars(tokenizer).get("_tokenizer")
    ignored = ["cache", "deprecation_warnings"]
    edges: list[Edge] = []
    if type(backend).__module__ == "tokenizers":
        ignored.append("_tokenizer")
        edges.append(("", None, type(backend)))
        if visit.digest:
            text = backend.to_str()
            # The JSON starts with the version, the truncation and the padding.
            settings, found, rest = text.partition('"added_tokens":')
            visit.note_bytes((rest if found else text).encode())
            _count_if_used_directly(visit, backend, settings)
    edges += objects.instance_rule(visit, tokenizer, ignored=ignored)
    visit.owned = False
    return edges


def _count_if_used_directly(visit: Visit, backend: Any, settings: str) -> None:
    def check() -> None:
        if not visit.findings.names.isdisjoint(("backend_tokenizer", "_tokenizer")):
            edges = [("", None, settings), ("", None, backend.encode_special_tokens)]
            visit.refer(("settings", id(backend)), backend, "padding and truncation of a tokenizer", lambda: edges)

    visit.last.append(check)


# By the name of the class or of one of its bases, so that no library has to be imported.
_RULES: dict[str, Rule] = {
    "builtins.function": definitions.function_rule,
    "builtins.type": definitions.class_rule,
    "builtins.module": definitions.module_rule,
    "builtins.code": definitions.code_rule,
    "builtins.cell": objects.cell_rule,
    "builtins.method": objects.method_rule,
    "builtins.builtin_function_or_method": objects.method_rule,
    "builtins.method-wrapper": objects.method_rule,
    "builtins.getset_descriptor": objects.descriptor_rule,
    "builtins.member_descriptor": objects.descriptor_rule,
    "builtins.method_descriptor": objects.descriptor_rule,
    "builtins.wrapper_descriptor": objects.descriptor_rule,
    "builtins.classmethod_descriptor": objects.descriptor_rule,
    "builtins.property": objects.attributes_rule("fget", "fset", "fdel"),
    "builtins.staticmethod": objects.attributes_rule("__func__"),
    "builtins.classmethod": objects.attributes_rule("__func__"),
    "builtins.dict": objects.collection_rule,
    "builtins.list": objects.collection_rule,
    "builtins.set": objects.collection_rule,
    "builtins.frozenset": objects.collection_rule,
    "collections.deque": objects.collection_rule,
    "builtins.mappingproxy": objects.view_rule(dict),
    "builtins.dict_keys": objects.view_rule(list),
    "builtins.dict_values": objects.view_rule(list),
    "builtins.dict_items": objects.view_rule(list),
    "builtins.bytearray": objects.buffer_rule,
    "builtins.memoryview": objects.buffer_rule,
    "pickle.PickleBuffer": objects.buffer_rule,
    "mmap.mmap": objects.buffer_rule,
    "_struct.Struct": objects.attributes_rule("format"),
    "_hashlib.HASH": objects.view_rule(lambda state: (state.name, state.digest())),
    "_json.Scanner": objects.stateless_rule,  # Made from the attributes of the decoder that holds it.
    "weakref.ReferenceType": objects.view_rule(lambda reference: reference()),
    "weakref.WeakKeyDictionary": objects.view_rule(dict),
    "weakref.WeakValueDictionary": objects.view_rule(dict),
    "_weakrefset.WeakSet": objects.view_rule(set),
    "_contextvars.ContextVar": objects.context_variable_rule,
    "typing.TypeVar": objects.view_rule(repr),
    "typing.ForwardRef": objects.view_rule(lambda reference: reference.__forward_arg__),
    "enum.Enum": objects.enum_rule,
    "functools.partial": objects.partial_rule,
    "functools._lru_cache_wrapper": objects.cached_function_rule,
    "functools.cached_property": objects.attributes_rule(),
    "functools.singledispatchmethod": objects.view_rule(lambda method: method.dispatcher),
    "_thread._local": objects.attributes_rule(),
    "_thread.lock": objects.stateless_rule,
    "_thread.RLock": objects.stateless_rule,
    "asyncio.locks.Lock": objects.stateless_rule,
    "asyncio.locks.Semaphore": objects.stateless_rule,
    "random.SystemRandom": objects.stateless_rule,
    "logging.Filterer": objects.stateless_rule,
    "loguru._logger.Logger": objects.stateless_rule,
    "tqdm.std.tqdm": objects.stateless_rule,
    "numpy.ndarray": array_rule,
    "numpy.generic": scalar_rule,
    "numpy.vectorize": objects.ignoring_rule("_ufunc"),
    "torch.Tensor": tensor_rule,
    "torch.nn.modules.module.Module": torch_module_rule,
    "_regex.Pattern": objects.view_rule(lambda pattern: (pattern.pattern, pattern.flags, pattern.named_lists)),
    "pydantic._internal._decorators.Decorator": objects.ignoring_rule("cls_ref"),
    "transformers.generation.configuration_utils.GenerationConfig": objects.ignoring_rule("_original_object_hash"),
    "tokenizers.Tokenizer": rust_tokenizer_rule,
    "transformers.tokenization_utils_base.PreTrainedTokenizerBase": tokenizer_rule,
}


@functools.lru_cache(maxsize=4096)
def rule_for(kind: type) -> Rule:
    """Return the rule for the instances of a class."""
    if kind in CONTAINERS:
        return objects.dict_rule if kind is dict else objects.container_rule
    bases = type.mro(kind)
    if any("_parmap_fingerprint_" in vars(base) for base in bases):
        return objects.fingerprint_rule
    if resource_kind(kind):
        return objects.resource_rule
    for base in bases:
        if rule := _RULES.get(f"{base.__module__}.{base.__name__}"):
            return rule
    return objects.instance_rule
