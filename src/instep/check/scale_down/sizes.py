"""The rule that makes a Transformers config small. It knows fields by their names, and imports no framework.

Every kind of layer stays, and so do positions, image sizes and patch sizes, which the data depends on.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_64_hexdigest

from instep.check.scale_down.settings import Part

VOCABULARY = 1536  # divisible by the usual numbers of tensor-parallel ranks

_LARGE_VOCABULARY = 8192  # smaller ones cost little, and are often codebooks with a structure of their own
_HEAD_SIZE = 32
_FEWEST_HEADS = 2
_LARGEST_TENSOR_PARALLEL = 48  # each number of ranks that shares out a layer in practice divides this
_FEWEST_LAYERS, _MOST_LAYERS = 2, 12  # between these, as many as it takes for each kind to appear
_MOST_STAGES = 8  # of a pipeline, each of which gets as many layers as the others
_MOST_KINDS = 4  # a list with more values than this gives each layer a number, and not a kind
_EXPERTS, _CHOSEN_EXPERTS = 8, 2
_ALIGNMENT = 16  # elements; grouped matrix products want rows of whole 16-byte words on each rank

_MAIN_WIDTHS = ("d_model", "hidden_size", "n_embd", "embed_dim", "emb_dim", "dim", "hidden_dim", "model_dim")
_WIDTH = re.compile(
    r"(hidden|intermediate|embed|embedding|emb|ffn?|mlp|projection|proj|inner|model|output|feedforward|expert)"
    r"_(size|dim)(_mlp|_global)?$|^d_(model|ff|inner|embed)$|^(n_embd|n_inner|dim|dff|dim_ff|dim_feedforward)$"
    r"|lora_rank$|^projector_input_dim$|^lru_width$|_d_ssm$"
)
_HEADS = re.compile(r"(attention_heads|^(\w+coder_)?(n|num)_heads?|^heads|^num_attention_heads_per_layer)$")
_KEY_HEADS = re.compile(r"(^|coder_|cross_|swa_|global_)(num_)?(key_value|kv|kv_n)_heads(_per_layer)?$")
_OTHER_HEADS = re.compile(r"^linear_num_(key_|value_)?heads$")  # the width does not depend on these
_HEAD_SIZES = ("head_dim", "d_kv", "d_head")
_TIED_TO_HEAD_SIZE = re.compile(r"head_(dim|size)|dim_head|rotary_dim|kv_channels|mrope|heterogeneity")
_STATE_SPACE_HEADS = {"mamba_n_heads": "mamba_d_head", "mamba_num_heads": "mamba_head_dim"}
_LAYERS = re.compile(r"(num_hidden_layers|num_layers|(?<!every_)n_layers?|coder_layers|^depth|^layers)$")
_FIRST_OF_A_KIND = re.compile(r"first_k_dense|num_dense_layers|layer_start_index|layer_offset")
_PERIOD = re.compile(r"(layer|attn|attention|sparse|window)\w*_(period|interval|step|freq|frequency|pattern)$|every_n")
_LAYER_NUMBERS = re.compile(r"(layers|indexes|indices|layer_ids|_idxs?|layer_id)$")
_FEATURE_LAYERS = re.compile(r"feature_layers?$|intermediate_layers_indices")
_EXPERT_COUNT = re.compile(r"^(moe_)?(num|n)_(local_|routed_|zero_)?experts$|^zero_expert_num$")
_EXPERT_CHOICE = re.compile(r"experts_per_tok|^moe_(top_?)?k$|^top_k_experts$")
_VOCABULARIES = re.compile(r"^(\w+coder_)?vocab_size(_per_layer_input)?$")
_ONE = ("n_group", "topk_group", "n_groups", "mamba_n_groups", "mamba_ngroups")

Fields = dict[str, Any]


def configs_in(config: Any) -> Iterator[Any]:
    """A config, and those of its towers."""
    yield config
    for value in vars(config).values():
        if hasattr(value, "model_type") and hasattr(value, "to_dict"):
            yield from configs_in(value)


def fingerprint(config: Any) -> str:
    """Equal for two configs of one architecture and size."""
    patterns = _WIDTH, _HEADS, _LAYERS, _EXPERT_COUNT
    sizes = [sorted(_numbers(vars(each), *patterns).items()) for each in configs_in(config)]
    return xxh3_64_hexdigest(repr((type(config).__name__, sizes)).encode())


def rough_parameters(config: Any) -> int:
    """A guess from the fields alone, which is within a factor of a few for a transformer."""
    total = 0
    for fields in (vars(each) for each in configs_in(config)):
        widths = sorted(_numbers(fields, _WIDTH).values()) or [0]
        width = fields.get(_main_width(fields), widths[0])
        experts = max(_numbers(fields, _EXPERT_COUNT).values(), default=1)
        layers = max(sum(_numbers(fields, _LAYERS).values()), len(fields.get("layers_block_type") or ()), 1)
        vocabulary = sum(_numbers(fields, re.compile("vocab_size")).values())
        total += width * (layers * (4 * width + 3 * max(widths[-1], 2 * width) * experts) + 2 * vocabulary)
    return total


def scale_down(configs: list[Any], ranks: int, kept: frozenset[Part]) -> None:
    """Change the configs of one model in place."""
    if "layers" not in kept:
        for config in configs:
            _cut_layers(config, ranks)
    if "widths" not in kept:
        _Widths(ranks).narrow(configs)
    if "vocabulary" not in kept:
        for config in configs:
            large = (name for name, size in _numbers(vars(config), _VOCABULARIES).items() if size > _LARGE_VOCABULARY)
            vars(config).update(dict.fromkeys(large, VOCABULARY))


def outline(config: Any) -> dict[str, int]:
    """The sizes that a report gives, of the widest tower."""
    fields = max((vars(each) for each in configs_in(config)), key=lambda fields: fields.get(_main_width(fields), 0))
    named = {"layers": _LAYERS, "attention heads": _HEADS, "experts": _EXPERT_COUNT}
    found = {"hidden size": fields.get(_main_width(fields), 0)}
    found |= {name: max(_numbers(fields, pattern).values(), default=0) for name, pattern in named.items()}
    return found | {"vocabulary": fields.get("vocab_size") or 0}


def _numbers(fields: Fields, *patterns: re.Pattern[str]) -> dict[str, int]:
    positive = {name: value for name, value in fields.items() if type(value) is int and value > 0}
    return {name: value for name, value in positive.items() if any(each.search(name) for each in patterns)}


def _main_width(fields: Fields) -> str:
    """A vision tower with both names is `embed_dim` wide, and gives features of `hidden_size`."""
    names = ("embed_dim", *_MAIN_WIDTHS) if "depth" in fields else _MAIN_WIDTHS
    return next((name for name in names if type(fields.get(name)) is int), "")


def _per_layer_fields(config: Any) -> dict[int, Fields]:
    """What single layers have in place of the config's own values."""
    spec = vars(config).get("_heterogeneity_spec")
    return spec.per_layer_overrides if spec else {}


def _cut_layers(config: Any, ranks: int) -> None:
    fields = vars(config)
    counts = {*_numbers(fields, _LAYERS).values()} or {len(fields.get("layers_block_type") or ())}
    sequences = {name: value for name, value in fields.items() if isinstance(value, list | tuple) and value}
    per_layer = {name: value for name, value in sequences.items() if len(value) in counts and len(value) > 2}
    numbered = {
        name: value
        for name, value in sequences.items()
        if _LAYER_NUMBERS.search(name) and all(type(each) is int for each in value)
        if name not in per_layer or len({*value}) == len(value)
    }
    per_layer = {name: value for name, value in per_layer.items() if name not in numbered}
    stages = math.gcd(ranks, _MOST_STAGES, max(counts))
    depth = math.ceil(_layers_needed(fields, list(per_layer.values())) / stages) * stages
    for name in _numbers(fields, _LAYERS):
        fields[name] = min(fields[name], depth)
    fields.update({name: value[:depth] for name, value in per_layer.items()})
    for name, value in numbered.items():
        if _FEATURE_LAYERS.search(name):  # the model joins as many features as there are numbers
            fields[name] = type(value)(max(-depth, min(each, depth - 1)) for each in value)
        elif any(counts):
            fields[name] = type(value)([each for each in value if each < depth] or [depth - 1])
    for name, value in fields.items():
        if type(value) is int and _FEATURE_LAYERS.search(name):
            fields[name] = max(-depth, min(value, depth - 1))
    fields.update(dict.fromkeys(_numbers(fields, re.compile("^num_kv_shared_layers$")), 0))
    overrides = _per_layer_fields(config)
    for layer in [layer for layer in overrides if layer >= depth]:
        del overrides[layer]


def _layers_needed(fields: Fields, per_layer: list[Any]) -> int:
    needed = [*_numbers(fields, _PERIOD).values(), *(each + 1 for each in _numbers(fields, _FIRST_OF_A_KIND).values())]
    needed.append(len(fields.get("block_types") or ()))  # a pattern that repeats
    for values in ([*map(repr, each)] for each in per_layer):
        if len({*values}) <= _MOST_KINDS:
            needed += [values.index(kind) + 1 for kind in {*values}]
    return max([_FEWEST_LAYERS, *(each for each in needed if each <= _MOST_LAYERS)])


class _Widths:
    """Widths that were equal stay equal, in all towers, and multiples of a tower's width stay multiples."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._towers: dict[int, int] = {}  # new widths, by the old

    def narrow(self, configs: list[Any]) -> None:
        towers = [each for each in configs if _main_width(vars(each))]
        # A tower that must keep its head size chooses first.
        for config in sorted(towers, key=_has_free_head_size):
            self._choose_width(vars(config), _has_free_head_size(config))
        for config in configs if self._towers else ():
            for fields in (vars(config), *_per_layer_fields(config).values()):
                self._narrow(fields, _has_free_head_size(config))

    def _heads(self, heads: int) -> int:
        """As many as the ranks could share out of the real number."""
        shared = math.gcd(heads, self._ranks, _LARGEST_TENSOR_PARALLEL)
        return shared if shared > 1 else min(heads, _FEWEST_HEADS)

    def _choose_width(self, fields: Fields, has_free_head_size: bool) -> None:
        width = fields[_main_width(fields)]
        heads = max(_numbers(fields, _HEADS).values(), default=0)
        if not heads or width % heads:
            narrow = 2 * _HEAD_SIZE * self._heads(width)
        else:
            size = width // heads
            narrow = self._heads(heads) * (min(size, _HEAD_SIZE) if has_free_head_size else size)
        self._towers.setdefault(width, min(width, narrow))

    def _width(self, old: int) -> int:
        for tower in sorted(self._towers, reverse=True):
            if old % tower == 0:
                return old // tower * self._towers[tower]
        widest, unit = max(self._towers), math.lcm(_ALIGNMENT, self._heads(old) * _ALIGNMENT // 2)
        return old if old <= self._towers[widest] else math.ceil(old * self._towers[widest] / widest / unit) * unit

    def _narrow(self, fields: Fields, has_free_head_size: bool) -> None:
        old = dict(fields)
        for name, value in old.items():
            if _WIDTH.search(name):
                fields[name] = _each(self._width, value)
            elif _HEADS.search(name):
                fields[name] = _each(self._heads, value)
            elif _KEY_HEADS.search(name):
                fields[name] = _each(lambda heads: self._key_heads(heads, old), value)
            elif _OTHER_HEADS.search(name):
                fields[name] = _each(lambda heads: math.gcd(heads, math.lcm(_FEWEST_HEADS, self._ranks)), value)
            elif _EXPERT_COUNT.search(name):
                fields[name] = _each(lambda count: min(count, math.lcm(_EXPERTS, self._heads(count))), value)
            elif _EXPERT_CHOICE.search(name):
                fields[name] = _each(lambda count: min(count, _CHOSEN_EXPERTS), value)
            elif name in _ONE:
                fields[name] = _each(lambda count: 1, value)
        self._fit_head_sizes(fields, old, has_free_head_size)

    def _key_heads(self, heads: int, old: Fields) -> int:
        queries = max(_numbers(old, _HEADS).values(), default=heads)
        return self._heads(heads) if heads == queries else math.gcd(heads, self._heads(queries))

    def _fit_head_sizes(self, fields: Fields, old: Fields, has_free_head_size: bool) -> None:
        """All heads together keep their proportion to the width."""
        pairs = dict(_STATE_SPACE_HEADS)
        if has_free_head_size:
            pairs |= {heads: size for heads in _numbers(old, _HEADS) for size in _HEAD_SIZES if old.get(size)}
        for heads, size in pairs.items():
            if type(old.get(heads)) is int and type(old.get(size)) is int:
                fields[heads] = self._heads(old[heads])
                fields[size] = self._width(old[heads] * old[size]) // fields[heads]
        if "head_dim" in pairs.values() and "query_pre_attn_scalar" in fields:
            fields["query_pre_attn_scalar"] = fields["head_dim"]


def _has_free_head_size(config: Any) -> bool:
    """Whether nothing else, such as the sections of a multimodal rotary embedding, must fit the head size."""
    fields = vars(config)
    has_sections = "mrope" in repr(getattr(config, "ignore_keys_at_rope_validation", None))
    has_lists = any("[" in repr(value) for name, value in fields.items() if name.startswith("rope_"))
    others = {name for name, value in fields.items() if value} - {*_HEAD_SIZES, *_STATE_SPACE_HEADS.values()}
    return not (has_sections or has_lists or any(map(_TIED_TO_HEAD_SIZE.search, others)))


def _each(change: Any, value: Any) -> Any:
    """A size may be given once, or for each layer."""
    if isinstance(value, list | tuple):
        return type(value)(_each(change, each) for each in value)
    return change(value) if type(value) is int and value > 0 else value
