"""Python kernels in front of ATen's own, at the CPU and CUDA keys, where every caller and thread passes."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from instep.torch_compat import dynamo

Around = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

# Every other random operation is built on one of these.
RANDOM = (
    "bernoulli_.float",
    "bernoulli_.Tensor",
    "bernoulli.out",
    "uniform_",
    "normal_",
    "normal.Tensor_float",
    "normal.float_Tensor",
    "normal.Tensor_Tensor",
    "random_",
    "random_.to",
    "random_.from",
    "randperm.generator_out",
    "multinomial",
    "multinomial.out",
    "exponential_",
    "geometric_",
    "cauchy_",
    "log_normal_",
    "poisson",
    "binomial",
    "_standard_gamma",
    "_sample_dirichlet",
    "native_dropout",
    "rrelu_with_noise",
)
# On a GPU these draw their dropout masks themselves.
FUSED_RANDOM = (
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)

_libraries: list[torch.library.Library] = []  # a kernel lasts as long as its library


def intercept(names: Iterable[str], around: Around) -> Callable[[], None]:
    """Route these ATen overloads through `around(name, kernel, args, kwargs)`, until the result is called."""
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for key in ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",):
        for name in names:
            if torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"aten::{name}", key):
                stock = torch.library.get_kernel(f"aten::{name}", key)
                with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                    library.impl(name, _kernel(name, stock, around), key, with_keyset=True)
    return library._destroy


def drops_out(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a fused attention call has dropout. Its rate is the only float that is passed by position."""
    return any(isinstance(value, float) and value > 0 for value in (*args, kwargs.get("dropout_p")))


def identity(generator: torch.Generator) -> int:
    """A kernel is handed another Python object than the one that the script made."""
    return generator._cdata  # type: ignore[attr-defined]


def _kernel(name: str, stock: Any, around: Around) -> Callable[..., Any]:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return around(name, partial(stock.call_boxed, keys), args, kwargs)

    return dynamo.never_compile(kernel)
