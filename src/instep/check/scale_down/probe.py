"""Scales a Transformers model down where the script builds it: in its constructor, or in `from_pretrained`."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import wrapt
from msgspec import convert, to_builtins
from msgspec.structs import replace

from instep.check import events
from instep.check.scale_down import adapters, checkpoints, options, sizes, vocabulary
from instep.check.scale_down.building import Builder
from instep.check.scale_down.settings import MOST_IN_FALLBACK, MOST_PARAMETERS, ScaleDownSettings
from instep.instrument import hooks
from instep.instrument.probe import Handle, Probe
from instep.torch_compat import patch

# Fields that a config gets, and is saved with: when it is scaled down, and when a model is then made from it.
_MARK, _BUILT = "instep_scaled_down", "instep_built"
_ROUGHNESS = 10  # no model has this many times the parameters that its config's fields suggest
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_NOT_OVERRIDES = ("dtype", "torch_dtype", "quantization_config", "distributed_config", "fusion_config")


class ScaleDownProbe(Probe):
    def __init__(
        self,
        settings: ScaleDownSettings,
        write: Callable[[events.Event], None],
        end: Callable[[events.Event], object],
        expect: Callable[[int], None],
    ) -> None:
        """`expect` is told how many parameters a model at full size has, before its weights are read."""
        super().__init__()
        self._settings, self._write, self._end, self._expect = settings, write, end, expect
        self._builder = Builder()
        self._token_ids = vocabulary.TokenIdProbe()
        self._reported: set[str] = set()
        self._is_loading = False  # `from_pretrained` has already decided about the model that is being made

    def install(self) -> None:
        self.keep(self._token_ids)
        wrapt.register_post_import_hook(self._patch, "transformers.modeling_utils")
        for known in self._settings.early:
            wrapt.register_post_import_hook(partial(self._watch_configs, known), known.config_module)

    def _patch(self, module: ModuleType) -> None:
        if not self.is_installed:
            return
        base = module.PreTrainedModel
        unbound = SimpleNamespace(from_pretrained=vars(base)["from_pretrained"].__func__)
        self.wrap(unbound, "from_pretrained", self._from_pretrained)
        self.replace(base, "from_pretrained", classmethod(unbound.from_pretrained))
        self.wrap(base, "__init__", self._construct)
        self.wrap(base, "resize_token_embeddings", _resize_token_embeddings)
        for probe in vocabulary.PaddingIndexProbe(), adapters.AdapterProbe(self._builder, _is_scaled_model, self._say):
            probe.install()
            self.keep(probe)

    def _watch_configs(self, known: events.ScaledDown, module: ModuleType) -> None:
        def made(config: Any) -> None:
            if sizes.fingerprint(config) == known.fingerprint:
                self._scale(config, known.parameters)

        if self.is_installed and (config_class := getattr(module, known.config_class, None)):
            self.keep(hooks.on_made(config_class, made))

    def _say(self, text: str) -> None:
        self._write(events.Remark("scaled down", text))

    def _dropped(self, text: str) -> None:
        self._write(events.Remark("dropped", text))

    def _construct(self, original: Callable[..., None], model: Any, /, *args: Any, **kwargs: Any) -> None:
        config = args[0] if args else kwargs.get("config")
        if not (self._builder.is_building or self._is_loading) and hasattr(config, "model_type"):
            self._prepare(type(model), config)
        original(model, *args, **kwargs)

    def _prepare(self, model_class: Any, config: Any) -> int:
        """Scale the config down if need be. The result is the size of a large model that stays as it is, or zero."""
        above = self._settings.above
        if _MARK not in vars(config) and sizes.rough_parameters(config) * _ROUGHNESS > (above or MOST_PARAMETERS):
            parameters = self._builder.count(model_class, config)
            if above is None or parameters <= above:
                self._write(events.LeftAtFullSize(parameters))
                return parameters
            self._scale(config, parameters)
        if _is_scaled(config):
            self._adopt(model_class, config)
        return 0

    def _scale(self, config: Any, parameters: int) -> None:
        """In place, since the script may size a layer of its own by the config that it holds."""
        fingerprint, before = sizes.fingerprint(config), sizes.outline(config)
        configs = list({id(each): each for each in sizes.configs_in(config) if _MARK not in vars(each)}.values())
        sizes.scale_down(configs, self._settings.ranks, self._settings.kept)
        changes = [(name, before[name], size) for name, size in sizes.outline(config).items() if size != before[name]]
        kind = type(config)
        event = events.ScaledDown("", kind.__module__, kind.__name__, fingerprint, parameters, 0, tuple(changes))
        for each in configs:
            vars(each)[_MARK] = to_builtins(event)

    def _adopt(self, model_class: Any, config: Any) -> None:
        """A model is about to be made from a config that was scaled down, in this launch or an earlier one."""
        if "vocabulary" not in self._settings.kept and not self._token_ids.is_installed:
            self._token_ids.install()
        options.drop_from_config(config, self._dropped)
        event = _mark_of(config)
        for each in sizes.configs_in(config):
            vars(each)[_BUILT] = True
        if event.fingerprint not in self._reported:  # its towers follow, with the same mark
            self._reported.add(event.fingerprint)
            parameters = self._builder.count(model_class, config)
            self._write(replace(event, model=model_class.__name__, scaled_parameters=parameters))
            if "widths" in self._settings.kept and parameters > MOST_IN_FALLBACK:
                self._end(events.Stopped("size"))

    def _from_pretrained(
        self,
        original: Callable[..., Any],
        model_class: Any,
        /,
        pretrained_model_name_or_path: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._builder.is_building:
            raise NotImplementedError("a model that loads another cannot be built from its config alone")
        load = partial(self._load, original, model_class)
        source, adapter = _base_and_adapter(pretrained_model_name_or_path, kwargs)
        hub = {name: kwargs[name] for name in _HUB_OPTIONS if kwargs.get(name) is not None}
        config, remaining = _config_of(model_class, source, hub, kwargs)
        if config is not None and (parameters := self._prepare(model_class, config)):
            self._expect(parameters)
        if config is None or not _is_scaled(config):
            return load(pretrained_model_name_or_path, *args, **kwargs)
        remaining = options.without_unsupported(remaining, self._dropped) | {"config": config}
        if source is None or (weights := self._stand_in(model_class, config, str(source), hub)) is None:
            return load(pretrained_model_name_or_path, *args, **remaining)
        adapter_options = dict(remaining.pop("adapter_kwargs", None) or {})
        loaded = load(None, *args, **remaining | {"state_dict": weights})
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.name_or_path = model.config.name_or_path = str(source)
        if isinstance(remaining.get("device_map"), dict) and not hasattr(model, "hf_device_map"):
            model.hf_device_map = remaining["device_map"]
        if model.can_generate() and remaining.get("generation_config") is None:
            with suppress(OSError):
                model.generation_config = type(model.generation_config).from_pretrained(source, **hub)
        if adapter:
            adapter_options.pop("_adapter_model_path", None)
            model.load_adapter(adapter, remaining.get("adapter_name"), adapter_kwargs=adapter_options)
        return loaded

    def _load(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with Handle(patch.replace(self, "_is_loading", True)):
            return original(*args, **kwargs)

    def _stand_in(
        self, model_class: Any, config: Any, source: str, hub: dict[str, Any]
    ) -> dict[str, torch.Tensor] | None:
        """None for a checkpoint that the script saved after its model was scaled down."""
        saved: dict[str, Any] = {}
        with suppress(OSError):
            saved = type(config).get_config_dict(source, **hub)[0]
        if _BUILT in repr(saved):
            return None
        seed = checkpoints.seed_of(source, _mark_of(config).fingerprint)
        weights = checkpoints.stand_in(self._builder, model_class, config, saved, seed)
        files = [] if saved else checkpoints.weight_files(Path(source, hub.get("subfolder", "")), "model", "pytorch")
        if checkpoints.fit(files, {name: tuple(each.shape) for name, each in weights.items()}):
            return None
        self._say("random weights replaced the pretrained ones, which were not read")
        return weights


def _is_scaled(config: Any) -> bool:
    return any(_MARK in vars(each) for each in sizes.configs_in(config))


def _is_scaled_model(model: torch.nn.Module) -> bool:
    configs = (vars(module).get("config") for module in model.modules())
    return any(hasattr(config, "model_type") and _is_scaled(config) for config in configs)


def _mark_of(config: Any) -> events.ScaledDown:
    return convert(
        next(vars(each)[_MARK] for each in sizes.configs_in(config) if _MARK in vars(each)), events.ScaledDown
    )


def _resize_token_embeddings(
    original: Callable[..., Any], model: Any, new_num_tokens: int | None = None, *args: Any, **kwargs: Any
) -> Any:
    """A vocabulary that was scaled down already takes every id."""
    if _is_scaled(model.config) and sizes.outline(model.config)["vocabulary"] == sizes.VOCABULARY:
        return model.get_input_embeddings()
    return original(model, new_num_tokens, *args, **kwargs)


def _base_and_adapter(source: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """`from_pretrained` may be pointed at an adapter, which names its model. An Auto class has looked that up."""
    if adapter := (kwargs.get("adapter_kwargs") or {}).get("_adapter_model_path"):
        return source, adapter
    with suppress(OSError, ValueError, KeyError, TypeError):
        if not Path(source, "config.json").exists():
            return json.loads(Path(source, "adapter_config.json").read_bytes())["base_model_name_or_path"], source
    return source, None


def _config_of(
    model_class: Any, source: Any, hub: dict[str, Any], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The config that `from_pretrained` will use, and the arguments that did not go into it."""
    given = kwargs.get("config")
    if kwargs.get("gguf_file"):
        return None, kwargs
    if hasattr(given, "model_type"):
        return given, kwargs
    try:
        config = model_class.config_class.from_pretrained(given or source, **hub)
        overrides = {
            name: each for name, each in kwargs.items() if name not in _NOT_OVERRIDES and hasattr(config, name)
        }
        if overrides:
            config = model_class.config_class.from_pretrained(given or source, **hub | overrides)
    except Exception:  # `from_pretrained` will meet the same error, and show it
        return None, kwargs
    return config, {name: each for name, each in kwargs.items() if name not in overrides}
