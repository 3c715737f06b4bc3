"""Which rule visits which class. A new kind of object is one line here."""

import functools

from parmap.introspect import definitions, libraries, objects
from parmap.introspect.plain import CONTAINERS
from parmap.introspect.resources import resource_kind
from parmap.introspect.visit import Rule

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
    "numpy.ndarray": libraries.array_rule,
    "numpy.generic": libraries.scalar_rule,
    "numpy.vectorize": objects.ignoring_rule("_ufunc"),
    "torch.Tensor": libraries.tensor_rule,
    "torch.nn.modules.module.Module": libraries.torch_module_rule,
    "_regex.Pattern": objects.view_rule(lambda pattern: (pattern.pattern, pattern.flags, pattern.named_lists)),
    "pydantic._internal._decorators.Decorator": objects.ignoring_rule("cls_ref"),
    "transformers.generation.configuration_utils.GenerationConfig": objects.ignoring_rule("_original_object_hash"),
    "tokenizers.Tokenizer": libraries.rust_tokenizer_rule,
    "transformers.tokenization_utils_base.PreTrainedTokenizerBase": libraries.tokenizer_rule,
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
