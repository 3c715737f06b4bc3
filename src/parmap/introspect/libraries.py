"""The rules for arrays, tensors and tokenizers, whose pickled state is costly or changes with use."""

import sys
from collections.abc import Sequence
from typing import Any

from parmap.introspect.findings import Edge
from parmap.introspect.objects import instance_rule
from parmap.introspect.visit import Visit

_BLOCK_BYTES = 1 << 24


def array_rule(visit: Visit, array: Any) -> Sequence[Edge]:
    numpy = sys.modules["numpy"]
    kind = type(array)
    edges: list[Edge] = [("", None, kind)]
    if kind is not numpy.memmap:
        edges += [(".{}", name, value) for name, value in getattr(array, "__dict__", {}).items()]
    visit.found_mutable(array)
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
        return instance_rule(visit, scalar)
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
    edges = [*instance_rule(visit, module, ignored={*ignored, "_forward_hooks", "_output_capturing_hooks_installed"})]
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
    edges += instance_rule(visit, tokenizer, ignored=ignored)
    visit.owned = False
    return edges


def _count_if_used_directly(visit: Visit, backend: Any, settings: str) -> None:
    def check() -> None:
        if not visit.findings.names.isdisjoint(("backend_tokenizer", "_tokenizer")):
            edges = [("", None, settings), ("", None, backend.encode_special_tokens)]
            visit.refer(("settings", id(backend)), backend, "padding and truncation of a tokenizer", lambda: edges)

    visit.last.append(check)
