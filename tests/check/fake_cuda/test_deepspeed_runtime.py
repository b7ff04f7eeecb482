from types import SimpleNamespace

import pytest
import torch

from instep.check.fake_cuda import deepspeed_runtime

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_stand_in_for_fused_adam_updates_as_torch_does(kind):
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(5, dtype=torch.float64, generator=generator)
    ours, theirs = (torch.nn.Parameter(start.clone()) for _ in range(2))
    fused, stock = (kind([each], lr=0.1, weight_decay=0.3) for each in (ours, theirs))
    fused.adam_w_mode, fused.param_groups[0]["bias_correction"] = kind is torch.optim.AdamW, True
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(5, dtype=torch.float64, generator=generator)
        deepspeed_runtime._adam_step(fused)
        stock.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("whole", "left"), [(64, None), (16, 16), (20, 20)])
def test_only_a_batch_size_that_suits_some_number_of_ranks_is_refitted(whole, left):
    class Config(SimpleNamespace):
        def _set_batch_related_parameters(self):
            pass

    deepspeed_runtime._fit_batch_size(SimpleNamespace(DeepSpeedConfig=Config))
    config = Config(
        train_batch_size=whole, train_micro_batch_size_per_gpu=4, gradient_accumulation_steps=2, world_size=2
    )
    config._set_batch_related_parameters()
    assert config.train_batch_size == left
