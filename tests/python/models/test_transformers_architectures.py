"""Each of transformers' causal models with experts loads and gives its own output, or is refused."""

import re

import pytest
import torch

import moesaic as ms
from moesaic._reference import relative_l2
from support.architectures import model_types, tiny
from support.cases import MAX_ERROR
from support.tiny_models import HIDDEN, IS_OLDER, input_ids, skip_if_it_cannot_run, typical_error

MODEL_TYPES = model_types()
REFUSED = {
    **dict.fromkeys(
        ("dbrx", "jetmoe", *(("aria_text", "longcat_flash") if IS_OLDER else ())),
        "lacks transformers' common interface",
    ),
    **dict.fromkeys(("inkling2_text", "inkling2_loop_text"), "activation is none that moesaic has"),
    "ergo": "normalises each expert's output",
}
MAX_LOGITS_ERROR = (
    4e-2  # Two layers round to BF16 some sixty times, by up to 2^-8, and the errors are random.
)


def test_nine_in_ten_load():
    assert len(REFUSED.keys() & set(MODEL_TYPES)) <= len(MODEL_TYPES) / 10


@pytest.mark.parametrize("model_type", sorted({"inkling_text", "jamba", "zaya"} & set(MODEL_TYPES)))
def test_what_is_stored_in_fp32_stays_so_in_a_model_that_we_do_not_know(model_type, tmp_path):
    (original := tiny(model_type)).save_pretrained(tmp_path)
    model = ms.from_pretrained(tmp_path)
    kept = r"\.(gate|router)\.|\.(A_log|D)$"
    assert {each.dtype for key, each in model.named_parameters() if re.search(kept, key)} == {torch.float32}
    with torch.no_grad():
        assert typical_error(*(each(input_ids()).logits for each in (model, original))) < MAX_LOGITS_ERROR


@pytest.mark.filterwarnings("ignore::FutureWarning:transformers", "ignore::FutureWarning:torch")
@pytest.mark.parametrize("model_type", MODEL_TYPES)
@torch.no_grad()
def test_it_gives_its_own_output_or_is_refused(model_type, tmp_path):
    skip_if_it_cannot_run(model_type)
    original = tiny(model_type)
    state = {
        key: tensor.bfloat16() if tensor.is_floating_point() else tensor
        for key, tensor in original.state_dict().items()
    }
    original.save_pretrained(tmp_path, state_dict=state)
    if model_type in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[model_type]):
            ms.from_pretrained(tmp_path)
        return

    model, calls = ms.from_pretrained(tmp_path), {}
    for name, module in model.named_modules():
        if isinstance(module, ms.MoE):
            module.register_forward_hook(
                lambda _, args, y, name=name: calls.update({name: (*args, y.clone())})
            )
    logits = model(input_ids(), use_cache=False).logits
    assert typical_error(logits, original(input_ids(), use_cache=False).logits) < MAX_LOGITS_ERROR
    assert calls
    if model_type == "llama4_text":  # Its own experts take other arguments.
        x = torch.randn(2, 9, HIDDEN).bfloat16()
        ours, own = (each.model.layers[0].feed_forward for each in (model, original))
        own.router.bfloat16().register_forward_pre_hook(lambda _, args: args[0].bfloat16())
        assert relative_l2(ours(x)[0], own(x.float())[0]) < 1e-2  # The inputs are rounded once more.
        return
    for name, (x, ids, weights, y) in calls.items():  # They may be too small a part of the logits to show.
        assert (
            relative_l2(y, original.get_submodule(name)(x.float(), ids.long(), weights.float())) < MAX_ERROR
        )
