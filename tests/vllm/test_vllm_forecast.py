"""What `moesaic inspect` says of the plugin without vLLM is what the plugin does in it."""

import pytest

import moesaic as ms
from engine_answers import assert_agree
from moesaic.checkpoints.dense import Conversion
from moesaic.checkpoints.outline import Outline
from moesaic.checkpoints.survey import list_items
from moesaic.integrations.transformers._outline import expert_readers
from moesaic.integrations.vllm._forecast import architecture_objection, forecast
from moesaic.integrations.vllm._objections import model_objection
from vllm_engines import expert_layers, generate, methods_of_ours, model_of, running


def verdicts(folder):
    outline = Outline(folder)
    return forecast(outline, list_items(outline, "cpu", Conversion(), expert_readers), "cpu")


@pytest.mark.parametrize(
    "convention",
    [
        *(f"compressed:{name}" for name in ("nvfp4", "mxfp4", "mxfp8", "fp8_block", "fp8_channel")),
        *(f"modelopt:{name}" for name in ("nvfp4", "mxfp8", "fp8_tensor", "fp8_channel", "fp8_block")),
        *("fp8:fp8_block", "fp8:fp8_tensor", "bf16", "awq:int4", "compressed:int4"),
    ],
)
def test_it_takes_the_layers_that_were_forecast(checkpoint, convention):
    model = checkpoint("qwen3_moe", convention)
    if any(each.objection for each in verdicts(model.folder)):
        with (
            pytest.raises(RuntimeError, match=r"does not serve .*experts: we lack the format"),
            running(model),
        ):
            pass
    else:
        with running(model) as llm:
            assert len(methods_of_ours(llm)) == 6


def test_it_knows_which_architectures_are_fused_by_hand():
    from vllm.model_executor.models import registry

    for architecture, (name, _) in (registry._TEXT_GENERATION_MODELS | registry._MULTIMODAL_MODELS).items():
        module = f"{name}." if name.startswith("vllm.") else f"vllm.model_executor.models.{name}"
        for kind in ("experts", "linear"):
            assert architecture_objection(kind, architecture) == model_objection(kind, architecture, [module])


@pytest.mark.parametrize(
    "options",
    [
        {"format": "nvfp4"},
        {"format": "mxfp4"},
        {"format": "fp8_block", "input_format": "fp8_block"},
    ],
    ids=str,
)
def test_it_serves_what_save_pretrained_writes(checkpoint, tmp_path, options):
    source = checkpoint("qwen3_moe", "bf16")
    model = ms.from_pretrained(source.folder, **options)
    model.save_pretrained(tmp_path)
    assert not any(each.objection for each in verdicts(tmp_path))
    saved = type(source)(tmp_path, ms.from_pretrained(tmp_path, input_format=None), {}, {}, {})
    with running(saved) as llm:
        assert {layer.quant_method.service.format for layer in expert_layers(model_of(llm))} == {
            options["format"]
        }
        tokens, log_probabilities = generate(llm)
    assert_agree(log_probabilities, saved.log_probabilities(tokens))
