"""Each private name of torch that instep uses still exists. The names are read from instep's source.

A name that is reached from an import, or given as `(owner, "name")`, is looked up exactly. An attribute of an object
is looked up in the class that `OWNERS` gives for it. Any other must at least occur in torch's source or operators.
"""

import ast
import functools
import importlib.util
import inspect
import re
from pathlib import Path

import pytest
import torch

import instep

SOURCE = Path(instep.__file__).parent
PRIVATE = re.compile(r"_[A-Za-z]\w*")
DDP, LOADER = "torch.nn.parallel.DistributedDataParallel", "torch.utils.data.dataloader"

OWNERS = {
    "torch.nn.Module": "_buffers _parameters _modules _non_persistent_buffers_set _forward_hooks _forward_pre_hooks "
    "_backward_hooks _backward_pre_hooks _is_replica",
    "torch.Tensor": "_base _version _indices _values",
    "torch.Generator": "_cdata",
    "torch.distributed.ProcessGroupGloo": "_get_sequence_number_for_group",
    "torch.ScriptObject": "_has_method",
    "torch._C._functions.AddBackward0": "_sequence_nr",
    "torch.amp.GradScaler": "_scale _device",
    "torch.library.Library": "_destroy",
    "torch.optim.Optimizer": "_optimizer_step_post_hooks",
    "torch._ops.OpOverload": "_op _schema _handle",
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "torch.distributed.tensor.DTensor": "_local_tensor",
    "torch.distributed.fsdp.FSDPModule": "_get_fsdp_state",
    "torch.distributed.fsdp.FullyShardedDataParallel": "_fsdp_wrapped_module",
    "torch.utils.data.DataLoader": "_get_iterator",
    f"{LOADER}._BaseDataLoaderIter": "_index_sampler _num_yielded _next_index",
    f"{LOADER}._MultiProcessingDataLoaderIter": "_send_idx",
    DDP: "_comm_hooks _delay_all_reduce_params _module_parameters",
    "argparse.ArgumentParser": "_option_string_actions",
}
OWNER_OF = {name: owner for owner, names in OWNERS.items() for name in names.split()}
# Of each group one is enough: the code uses whichever this torch has.
ALTERNATIVES = [{"_fsdp_param_group", "_fsdp_param_groups"}]


def _imports(tree):
    """The dotted name in torch that each imported name stands for."""
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {
                each.asname or each.name.partition(".")[0]: each.name if each.asname else None for each in node.names
            }
        elif isinstance(node, ast.ImportFrom):
            found |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    return {name: path or name for name, path in found.items() if (path or name).partition(".")[0] == "torch"}


def _dotted(node, imports):
    if isinstance(node, ast.Attribute):
        return (owner := _dotted(node.value, imports)) and f"{owner}.{node.attr}"
    if isinstance(node, ast.Constant):
        return node.value if re.fullmatch(r"torch(\.\w+)+", str(node.value)) else None
    return imports.get(node.id) if isinstance(node, ast.Name) else None


def _is_private(dotted):
    return any(map(PRIVATE.fullmatch, dotted.split(".")))


def _names_in(path):
    """The dotted private names in a file, and the private attributes and strings whose owner it does not show."""
    tree = ast.parse(path.read_text())
    imports, placed, loose = _imports(tree), set(), set()
    dotted = set(imports.values())
    for node in ast.walk(tree):  # a parent comes before its children
        pair = node.elts if isinstance(node, ast.Tuple) else node.args if isinstance(node, ast.Call) else []
        is_seam = len(pair) > 1 and isinstance(pair[1], ast.Constant) and PRIVATE.fullmatch(str(pair[1].value))
        if is_seam and (owner := _dotted(pair[0], imports)):
            dotted.add(f"{owner}.{pair[1].value}")
            placed.add(pair[1])
        if name := _dotted(node, imports):
            dotted.add(name)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "sys"):
            loose.add(node.attr)
        elif isinstance(node, ast.Constant) and node not in placed:
            loose.add(str(node.value))
    own = [name for name in loose if "instep" in name]
    return set(filter(_is_private, dotted)), set(filter(PRIVATE.fullmatch, loose)).difference(own)


FOUND = {path: _names_in(path) for path in sorted((SOURCE / "torch_compat").glob("*.py"))}
OF_DEEPSPEED = sorted(FOUND.pop(SOURCE / "torch_compat" / "zero.py")[1])
DOTTED = sorted({name for dotted, _ in FOUND.values() for name in dotted})
LOOSE = sorted({name for _, loose in FOUND.values() for name in loose})


def _resolve(dotted):
    """A module may be hidden by a function of its name, or not be imported by its parent."""
    try:
        return importlib.import_module(dotted)
    except ImportError:
        owner, _, name = dotted.rpartition(".")
        return getattr(_resolve(owner), name)


def _defines(kind, name):
    if hasattr(kind, name):
        return True
    sources = (inspect.getsource(each) for each in kind.__mro__ if each.__module__ not in ("builtins", "torch._C"))
    return any(re.search(rf"\.{name}\b[^=\n(]*= |\"{name}\"", source) for source in sources)


@functools.cache
def _all_of_torch():
    root = Path(torch.__file__).parent
    files = (path for pattern in ("*.py", "*.pyi") for path in root.rglob(pattern) if "testing" not in path.parts)
    return b"\n".join([*map(Path.read_bytes, files), *map(str.encode, torch._C._dispatch_get_all_op_names())])


@pytest.mark.parametrize("dotted", DOTTED)
def test_a_name_is_still_where_it_was(dotted):
    owner, _, name = dotted.rpartition(".")
    if name.startswith("_cuda_") and not torch.backends.cuda.is_built():
        assert f"def {name}(".encode() in _all_of_torch()  # the stubs are those of every build
    else:
        assert hasattr(_resolve(owner), name) or importlib.import_module(dotted)


@pytest.mark.parametrize("name", LOOSE)
def test_an_attribute_still_exists(name):
    if name in OWNER_OF:
        assert _defines(_resolve(OWNER_OF[name]), name)
    else:
        names = next((group for group in ALTERNATIVES if name in group), {name})
        assert any(re.search(rf"{each}\b".encode(), _all_of_torch()) for each in names)


def test_deepspeed_still_has_its_names():
    if (spec := importlib.util.find_spec("deepspeed")) is None:
        pytest.skip("needs DeepSpeed")
    source = "".join(path.read_text("utf-8") for path in Path(spec.origin).with_name("runtime").rglob("*.py"))
    assert OF_DEEPSPEED and not [name for name in OF_DEEPSPEED if f"def {name}(" not in source]


def test_the_search_finds_each_form_of_use(tmp_path):
    (path := tmp_path / "sample.py").write_text(
        "import torch.distributed as dist\nfrom torch.utils import _a\nSEAM = dist, '_b'\ndist._c.d\nx._e\nx['_f']"
    )
    dotted, loose = _names_in(path)
    assert dotted == {"torch.utils._a", *(f"torch.distributed.{name}" for name in ("_b", "_c", "_c.d"))}
    assert loose == {"_e", "_f"} and not _defines(torch.nn.Module, "_buffer")


def test_every_owner_is_still_needed():
    assert OWNER_OF.keys() <= set(LOOSE)


def test_no_other_module_reaches_a_private_name_of_torch():
    others = (path for path in SOURCE.rglob("*.py") if path not in FOUND and "torch" in path.read_text())
    assert not {str(path.relative_to(SOURCE)): names for path in others if (names := _names_in(path)[0])}
