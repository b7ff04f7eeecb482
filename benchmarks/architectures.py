"""How many of Transformers' architectures can be scaled down, and then run forward and backward on text.

Each is built from its config's defaults, whatever its size. Name some, as in `llama t5`, to see their tracebacks.
"""

import os
import sys
import traceback
import warnings

os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

import torch
import transformers
from harness import figure
from transformers.models.auto import modeling_auto

from instep.check.scale_down.probe import ScaleDownProbe
from instep.check.scale_down.settings import ScaleDownSettings

TARGET = 250
MOST_PARAMETERS = 50_000_000
MAPPINGS = ("MASKED_LM", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")


def architectures():
    found = {}
    for kind in MAPPINGS:
        found |= getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES")
    return found


def run(model_class, config):
    scaled = []

    def write(event):
        if hasattr(event, "scaled_parameters"):
            scaled.append(event)
            if event.scaled_parameters > MOST_PARAMETERS:
                raise ValueError(f"{event.scaled_parameters:,} parameters are left")

    vocabulary = getattr(config.get_text_config(), "vocab_size", None) or 100
    with ScaleDownProbe(ScaleDownSettings(above=1), write, end=sys.exit, expect=int):
        with torch.device("meta"):  # a model that stays large must not be built
            model_class(config)
        if not scaled:
            raise ValueError("it was not scaled down")
        model = model_class(config).train()
        ids = torch.arange(16).view(2, 8) + vocabulary // 3
        decoder = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), **decoder).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2)[:16], ids.flatten())
        loss.backward()
    if not loss.isfinite():
        raise ValueError("the loss is not finite")


def main(named):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.manual_seed(0)
    passed = tried = 0
    for name, class_name in architectures().items():
        if named and name not in named:
            continue
        try:
            model_class = getattr(transformers, class_name)
            config = model_class.config_class()
        except Exception:  # it has no defaults, or needs another package
            continue
        tried += 1
        try:
            run(model_class, config)
            passed += 1
        except Exception as error:
            print(traceback.format_exc() if named else f"{name}: {error!r}"[:160], file=sys.stderr)
    beside = f"at least {TARGET}: {'met' if passed >= TARGET else 'MISSED'}; of {tried}"
    figure(
        f"architectures of Transformers {transformers.__version__} that scale down and run", passed, "", None, beside
    )


if __name__ == "__main__":
    main(sys.argv[1:])
