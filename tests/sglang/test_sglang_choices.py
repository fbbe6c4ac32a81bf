"""Which layers the plugin takes, what it leaves to SGLang, and how it fails."""

import os
import subprocess
import sys

import pytest

from sglang_engines import assert_generates_like, running

LOAD_PLUGINS = "from sglang.srt.plugins import load_plugins; load_plugins()"


def run(program, **variables):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_the_entry_point_is_idle_without_the_switch():
    program = """
import sys
from importlib import metadata
(entry,) = metadata.entry_points(group="sglang.srt.plugins", name="moesaic")
entry.load()()
sys.exit("moesaic" in sys.modules)
"""
    assert run(program).returncode == 0


@pytest.mark.parametrize(
    ("damage", "switch", "message"),
    [
        ("pass", "yes", "MOESAIC_SGLANG is 'yes', but must be one of"),
        (
            "import sys; sys.modules['moesaic._native'] = None",
            "1",
            "plugin cannot start: import of moesaic._native",
        ),
    ],
)
def test_a_failure_that_sglang_would_swallow_ends_the_program(damage, switch, message):
    result = run(f"{damage}; {LOAD_PLUGINS}", MOESAIC_SGLANG=switch)
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]


def test_a_changed_interface_is_named(monkeypatch):
    from moesaic.integrations import sglang as plugin

    method = "sglang.srt.layers.quantization.base_config.FusedMoEMethodBase.apply"
    monkeypatch.setattr(method, lambda self, layer, tokens: tokens)
    monkeypatch.setenv("MOESAIC_SGLANG", "strict")
    with pytest.raises(
        RuntimeError, match=r"FusedMoEMethodBase.apply takes \(self layer tokens\).* Install SGLang"
    ):
        plugin.register()


def test_switched_off_it_serves_nothing(checkpoint):
    model = checkpoint("qwen3_moe", "bf16")
    with running(model, "0") as engine:
        assert_generates_like(engine, model)
        assert "moesaic serves" not in engine.log()


def test_the_summary_in_the_manual_is_the_real_one(checkpoint, pytestconfig):
    with running(checkpoint("qwen3_moe", "modelopt_experts:nvfp4"), "1") as engine:
        log = engine.log()
    summary = log[log.index("Qwen3MoeForCausalLM: moesaic") :].splitlines()[:4]
    assert "\n".join(summary) in (pytestconfig.rootpath / "docs" / "sglang.md").read_text()


def test_what_we_cannot_serve_goes_to_sglang_unless_strict(checkpoint):
    model = checkpoint("qwen3_moe", "bf16", num_experts=34, moe_intermediate_size=32, num_experts_per_tok=33)
    with running(model, "1") as engine:
        assert_generates_like(engine, model)
        assert "SGLang: 2 experts: top_k is 33" in engine.log()
    with (
        pytest.raises(RuntimeError, match=r"does not serve .*experts: top_k is 33.*MOESAIC_SGLANG=1"),
        running(model),
    ):
        pass


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"input_format": "nvfp4"}, {}, "MOESAIC_SGLANG_INPUT_FORMAT is nvfp4, but no layer"),
        ({"exchange": "1"}, {}, "MOESAIC_SGLANG_EXCHANGE is 1, but no layer"),
        ({}, {"moe_runner_backend": "triton"}, "does not serve .*experts: --moe-runner-backend is triton"),
    ],
)
def test_what_cannot_take_effect_is_refused(checkpoint, settings, options, message):
    model = checkpoint("qwen3_moe", "bf16")
    with pytest.raises(RuntimeError, match=message), running(model, settings=settings, **options):
        pass
