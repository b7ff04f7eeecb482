"""Models are built in this process, under the probe that a rank would have."""

import json

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from instep.check import events
from instep.check.scale_down.probe import ScaleDownProbe
from instep.check.scale_down.settings import ScaleDownSettings

IDS = torch.arange(16).view(2, 8) + 20_000
LLAMA_7B = 6_738_415_616


class Scaling(ScaleDownProbe):
    def __init__(self, **settings):
        self.events = []
        super().__init__(ScaleDownSettings(**settings), self.events.append, pytest.fail, lambda parameters: None)

    @property
    def models(self):
        return [each for each in self.events if isinstance(each, events.ScaledDown)]

    @property
    def said(self):
        return " ".join(each.text for each in self.events if isinstance(each, events.Remark))


@pytest.fixture
def scaling():
    with Scaling() as probe:
        yield probe


@pytest.fixture
def checkpoint(tmp_path):
    """Its weights cannot be read."""
    folder = tmp_path / "llama"
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], pad_token_id=31_999).save_pretrained(folder)
    transformers.GenerationConfig(max_new_tokens=7).save_pretrained(folder)
    (folder / "model.safetensors").write_text("not weights")
    return folder


def size(model):
    return sum(each.numel() for each in model.parameters())


def same_weights(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


def trains(model, **inputs):
    loss = model.train()(**{"input_ids": IDS, "labels": IDS, **inputs}).loss
    loss.backward()
    return bool(loss.isfinite())


@pytest.mark.parametrize("name", ["llama", "mixtral", "deepseek_v3", "gemma3_text", "qwen3_next", "gpt_neox"])
def test_an_architecture_is_scaled_down_and_trains(scaling, name):
    config = AutoConfig.for_model(name)
    kinds = set(getattr(config, "layer_types", None) or ())
    model = AutoModelForCausalLM.from_config(config)
    assert trains(model)
    assert [each.scaled_parameters for each in scaling.models] == [size(model)]
    assert size(model) < 10_000_000
    assert set(getattr(model.config, "layer_types", None) or ()) == kinds


def test_the_towers_of_a_model_still_fit_together(scaling):
    model = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig())
    ids = torch.tensor([[model.config.image_token_id] * 576 + [5, 6]])
    assert trains(model, input_ids=ids, labels=ids, pixel_values=torch.ones(1, 3, 336, 336))
    assert len(scaling.models) == 1


def test_a_small_model_keeps_its_bits():
    def build():
        torch.manual_seed(0)
        config = transformers.LlamaConfig()
        config.update({"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3, "head_dim": 8})
        return transformers.LlamaForCausalLM(config), torch.rand(1)

    plain, draw = build()
    with Scaling() as scaling:
        model, draw_after = build()
    assert same_weights(plain, model) and draw == draw_after and not scaling.models


def test_full_size_is_left_alone():
    with Scaling(above=None), torch.device("meta"):
        assert size(transformers.LlamaForCausalLM(transformers.LlamaConfig())) == LLAMA_7B


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_the_ranks_can_share_the_heads_and_the_layers(ranks):
    with Scaling(ranks=ranks), torch.device("meta"):
        config = transformers.MistralForCausalLM(transformers.MistralConfig()).config
    shared = config.num_attention_heads, config.num_key_value_heads, config.intermediate_size, config.vocab_size
    assert not any(each % ranks for each in (*shared, config.num_hidden_layers))


def test_pretrained_weights_do_not_depend_on_the_seed_and_draw_nothing(scaling, checkpoint):
    models = []
    for seed in (0, 1):
        state = torch.manual_seed(seed).get_state()
        models.append(transformers.LlamaForCausalLM.from_pretrained(checkpoint))
        assert torch.equal(state, torch.get_rng_state())
    assert same_weights(*models) and not models[0].training
    assert models[0].config.name_or_path == str(checkpoint) and models[0].generation_config.max_new_tokens == 7
    assert [each.parameters for each in scaling.models] == [LLAMA_7B]


def test_a_new_head_is_drawn_from_the_scripts_generator(scaling, checkpoint):
    one, other = (AutoModelForSequenceClassification.from_pretrained(checkpoint, num_labels=3) for _ in range(2))
    assert same_weights(one.model, other.model) and not same_weights(one.score, other.score)
    assert len(one.score.weight) == 3


def test_options_for_a_large_model_are_dropped_and_named(scaling, checkpoint):
    model = AutoModelForCausalLM.from_pretrained(
        checkpoint,
        dtype=torch.bfloat16,
        device_map="auto",
        attn_implementation="flash_attention_2",
        quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True),
    )
    assert trains(model.cpu()) and model.dtype == torch.bfloat16
    assert all(word in scaling.said for word in ("quantization", "FlashAttention", "device_map"))


def test_token_ids_of_the_whole_vocabulary_work(scaling, checkpoint):
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    model.resize_token_embeddings(32_001)
    scores = model(IDS).logits.log_softmax(-1)
    chosen = scores.gather(-1, IDS[..., None]).flatten()
    loss = torch.nn.functional.cross_entropy(scores.flatten(0, 1), IDS.flatten(), ignore_index=20_000)
    torch.testing.assert_close(loss, -chosen[1:].mean())
    assert model.generate(IDS, repetition_penalty=1.2).shape == (2, 15)


@pytest.mark.parametrize("has_config", [True, False])
def test_the_scripts_own_checkpoint_is_read_in_a_later_launch(checkpoint, tmp_path, has_config):
    with Scaling():
        model = AutoModelForCausalLM.from_pretrained(checkpoint)
        torch.nn.init.ones_(model.lm_head.weight)
        model.save_pretrained(tmp_path / "own")
    if not has_config:
        (tmp_path / "own/config.json").unlink()
    with Scaling() as scaling:
        given = {} if has_config else {"config": AutoConfig.from_pretrained(checkpoint)}
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "own", **given)
        assert same_weights(model, loaded) and trains(loaded)
    assert [each.parameters for each in scaling.models] == [LLAMA_7B]


def test_configs_can_be_scaled_down_as_they_are_made(checkpoint):
    with Scaling() as first:
        width = AutoModelForCausalLM.from_pretrained(checkpoint).config.hidden_size
    with Scaling(early=tuple(first.models)) as second:
        assert AutoConfig.from_pretrained(checkpoint).hidden_size == width
        assert trains(AutoModelForCausalLM.from_pretrained(checkpoint))
    assert second.models == first.models


def test_a_saved_adapter_is_replaced_unless_the_script_saved_it(scaling, checkpoint, tmp_path):
    import peft
    from safetensors.torch import save_file

    theirs, own = tmp_path / "theirs", tmp_path / "own"
    peft.LoraConfig(target_modules=["q_proj"], base_model_name_or_path=str(checkpoint)).save_pretrained(theirs)
    key = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    save_file({key: torch.zeros(8, 4096)}, theirs / "adapter_model.safetensors")

    def up(model):
        return next(each for name, each in model.named_parameters() if "lora_B" in name)

    def loaded(folder):
        base = AutoModelForCausalLM.from_pretrained(checkpoint)
        yield peft.PeftModel.from_pretrained(base, folder, is_trainable=True)
        yield AutoModelForCausalLM.from_pretrained(folder)
        yield transformers.LlamaForCausalLM.from_pretrained(folder)

    model, *others = loaded(theirs)
    assert trains(model) and up(model).any() and "adapter" in scaling.said
    assert all(torch.equal(up(model), up(each)) for each in others)
    torch.nn.init.ones_(up(model))
    model.save_pretrained(own)
    assert json.loads((own / "adapter_config.json").read_text())["base_model_name_or_path"] == str(checkpoint)
    assert all(up(each).eq(1).all() for each in loaded(own))
