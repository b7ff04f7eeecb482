"""Seeing every operation, and reading tensors, without being seen.

A TorchDispatchMode would change the job's bits: while one is active torch takes other formulas for some gradients, and
torch.compile gives up. A kernel for each operator, on a dispatch key of our own, changes neither. One Python fallback
for all would be simpler, but torch fails an assertion when that meets a tensor subclass or a dispatch mode.
"""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import _C
from torch._guards import CompileContext

from instep.torch_compat import modes, sharding

_KEY_NAME = "DeferredInit"  # above autograd and autocast; torch reserves it for torchdistx, and registers nothing on it
_KEY: Any = _C._parse_dispatch_key(_KEY_NAME)
_FUNCTORCH_KEYS = _C.DispatchKeySet(_C.DispatchKey.FuncTorchDynamicLayerFrontMode).add(
    _C.DispatchKey.FuncTorchDynamicLayerBackMode
)

set_observing = partial(_C._dispatch_tls_set_dispatch_key_included, _KEY)  # for this thread and its backward passes
no_dispatch_hooks = partial(_C._ExcludeDispatchKeyGuard, (modes.PYTHON_KEYS | _FUNCTORCH_KEYS).add(_KEY))
is_transformed = _C._functorch.is_functorch_wrapped_tensor  # by grad, vmap or another function of torch.func
running_node = _C._current_autograd_node
is_jit_tracing = _C._is_tracing
compile_context = CompileContext.try_get
LOADER_ITERATOR = torch.utils.data.dataloader._BaseDataLoaderIter

_libraries: dict[str, torch.library.Library] = {}
_considered: set[str] = set()
_UNSEEN = re.compile(
    r"(profiler|prim|prims|streams|inductor)::|"
    r"aten::(detach_$|resize_|resize_as_|set_$|set_data|record_stream|sym_|is_(?!nonzero)|size$"
    r"|stride$|result_type|_has_|_unsafe_view|_fw_|_make_dual|_unpack_dual|_version|_backward$|retain|requires_grad_)"
)
_ALLOCATES = re.compile(r"(new_)?empty(_like|_strided|_permuted)?")
IMPORTS = "lift_fresh"  # torch.tensor, as_tensor and from_numpy pass their result through this view
_OVERWRITES = re.compile(
    r"\w+_like|new_\w+|(_foreach_)?(copy|zero)_|(fill|normal|uniform|bernoulli|random|exponential|geometric|cauchy)_"
)
_FILLS_PART = re.compile(r"_?(index_(put|copy|fill)|masked_(fill|scatter)|put|fill_diagonal|tri[lu]|(\w+_)?scatter$)")


class OperatorInfo(NamedTuple):
    name: str
    call: Callable[..., Any]
    collective: bool
    allocates: bool  # its result holds anything
    mutates: bool
    random: bool
    first_input: int  # arguments before it are only overwritten, or give only a shape
    outs: frozenset[str]  # the keywords that are only overwritten
    changes_first: bool  # its result is in its first argument, which it does not return
    fills_part: bool  # the rest of its result may be memory that nothing has initialised
    non_blocking: int | None  # the position of that argument

    def may_not_block(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        at = self.non_blocking
        return at is not None and bool(args[at] if at < len(args) else kwargs.get("non_blocking"))


@cache
def describe(qualified: str) -> OperatorInfo:
    """From a name such as `aten::add.Tensor`."""
    namespace, _, rest = qualified.partition("::")
    name, _, overload = rest.partition(".")

    def find() -> Any:
        return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")

    op = find()
    schema = op._schema
    written = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    return OperatorInfo(
        name if namespace == "aten" else f"{namespace}.{name}",
        op._op if namespace == "aten" else lambda *args, **kwargs: find()._op(*args, **kwargs),  # it may be redefined
        "c10d" in namespace or namespace == "symm_mem",
        bool(_ALLOCATES.fullmatch(name)),
        bool(written),
        torch.Tag.nondeterministic_seeded in op.tags,
        int(bool(_OVERWRITES.fullmatch(name))),
        frozenset(each.name for each in written if each.kwarg_only),
        not schema.returns and bool(written) and written[0].name == schema.arguments[0].name,
        bool(_FILLS_PART.match(name.removesuffix("_"))),
        next((at for at, each in enumerate(schema.arguments) if each.name == "non_blocking"), None),
    )


def install_kernel(kernel: Callable[..., Any]) -> None:
    """`kernel(name, *args, **kwargs)` is given each operation that computes values, in threads that are observing.

    Call it again to take in the operators that have been defined since.
    """
    if not _libraries:
        _library("_").fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    new = set(_C._dispatch_get_all_op_names()) - _considered
    for schema in _C._jit_get_all_schemas() if new else ():
        name = f"{schema.name}.{schema.overload_name}".removesuffix(".")
        if name in new and name not in _considered:
            _considered.add(name)
            if not _UNSEEN.match(schema.name) and not _is_view(schema):
                # Library.impl would spend longer on each name than all of this takes.
                _library(name.partition("::")[0]).m.impl(name, _KEY_NAME, partial(kernel, name), False)


def _library(namespace: str) -> Any:
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    return _libraries[namespace]


def _is_view(schema: Any) -> bool:
    aliases = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    return aliases and schema.name != f"aten::{IMPORTS}"


def ends_in_stock_code(optimizer: torch.optim.Optimizer) -> bool:
    """Torch's optimizers call their closure before their first operation, and only LBFGS calls it again."""
    stock = type(optimizer).__module__.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.LBFGS)
    return stock and not optimizer._optimizer_step_post_hooks


def is_part(tensor: torch.Tensor) -> bool:
    """Whether it is a view that leaves some of its base out."""
    return tensor._base is not None and tensor._base.numel() > tensor.numel()


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each change in place that autograd sees."""
    return tensor._version


def is_wrapper(cls: type[torch.Tensor]) -> bool:
    """Such a tensor keeps its values somewhere other than in its own storage."""
    return cls.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl


def parts_of(tensor: Any) -> list[torch.Tensor]:
    """The tensors that hold a wrapper's or a sparse tensor's values; none if they are unknown, or are still to come."""
    if is_transformed(tensor):
        return [] if _C._functorch.is_functionaltensor(tensor) else [_C._functorch.get_unwrapped(tensor)]
    if is_wrapper(type(tensor)):
        if type(tensor).__name__ == "ShardedTensor":
            return [shard.tensor for shard in tensor.local_shards()] or [torch.empty(0)]
        if type(tensor).__name__ == "AsyncCollectiveTensor" and not tensor.completed:
            return []
        return sharding.inner_tensors(tensor)
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.is_sparse_csr:
        return [tensor.values()]
    return [tensor.int_repr()] if tensor.is_quantized else []


def numeric_settings() -> dict[str, object]:
    """Read without the older TF32 switches, which raise once the newer ones have been used."""
    return {
        "threads": torch.get_num_threads(),
        "default dtype": torch.get_default_dtype(),
        "deterministic algorithms": _C._get_deterministic_algorithms(),
        "float32 matmul precision on CUDA": _C._get_fp32_precision_getter("cuda", "matmul"),
        "float32 convolution precision on CUDA": _C._get_fp32_precision_getter("cuda", "conv"),
        "float32 matmul precision on the CPU": _C._get_fp32_precision_getter("mkldnn", "matmul"),
        "float16 reduced-precision reduction": _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        "bfloat16 reduced-precision reduction": _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        "cudnn.enabled": _C._get_cudnn_enabled(),
        "cudnn.benchmark": _C._get_cudnn_benchmark(),
        "cudnn.deterministic": _C._get_cudnn_deterministic(),
        "mkldnn.enabled": _C._get_mkldnn_enabled(),
        "flash attention": _C._get_flash_sdp_enabled(),
        "memory-efficient attention": _C._get_mem_efficient_sdp_enabled(),
        "cuDNN attention": _C._get_cudnn_sdp_enabled(),
    }
