"""Activations and biases follow their formulas."""

import pytest
import torch
from torch.nn.functional import gelu

import moesaic as ms
from moesaic import _reference
from support.cases import Batch
from support.pairings import (
    SAMPLE,
    Pairing,
    for_both_layers,
    for_pairings,
    for_tokens,
    in_format,
    moe_case,
    of_floats,
)

# Each with its formula.
ACTIVATIONS = {
    "swiglu": ("swiglu", lambda g, u: g * g.sigmoid() * u),
    "swiglu_clamped": (
        ms.Activation("swiglu", limit=1.5),
        lambda g, u: g.clamp(max=1.5) * g.clamp(max=1.5).sigmoid() * u.clamp(-1.5, 1.5),
    ),
    "swiglu_oai": (
        "swiglu_oai",
        lambda g, u: g.clamp(max=7) * (1.702 * g.clamp(max=7)).sigmoid() * (u.clamp(-7, 7) + 1),
    ),
    "swiglu_oai_changed": (
        ms.Activation("swiglu_oai", alpha=0.5, beta=-2),
        lambda g, u: g * (0.5 * g).sigmoid() * (u - 2),
    ),
    "swiglu_step": (
        ms.Activation("swiglu_step", limit=1.5),
        lambda g, u: (g * g.sigmoid()).clamp(max=1.5) * u.clamp(-1.5, 1.5),
    ),
    "geglu": ("geglu", lambda g, u: gelu(g) * u),
    "geglu_clamped": (
        ms.Activation("geglu", limit=1.5, beta=1),
        lambda g, u: gelu(g.clamp(max=1.5)) * (u.clamp(-1.5, 1.5) + 1),
    ),
    "geglu_tanh": ("geglu_tanh", lambda g, u: gelu(g, approximate="tanh") * u),
    "relu2": ("relu2", lambda g, u: u.relu() ** 2),
    "relu2_clamped": (ms.Activation("relu2", limit=1.5), lambda g, u: u.clamp(0, 1.5) ** 2),
}


def with_activation(case, name):
    case = case.but(activation=ACTIVATIONS[name][0])
    return case.but(gate=None, gate_bias=None) if "relu2" in name else case


class TestActivations:
    @pytest.mark.parametrize("name", ACTIVATIONS)
    def test_follow_their_formulas_value_by_value(self, backend, name):
        """A token holds g and then u, and FP16 keeps the two GeGLUs apart."""
        activation, formula = ACTIVATIONS[name]
        g, u = torch.meshgrid(torch.arange(-64, 64) / 4, torch.arange(-32, 32) / 2 + 0.25, indexing="ij")
        select = torch.eye(128, dtype=torch.float16)[None]
        weights = {
            "gate": None if "relu2" in name else select[:, :64],
            "up": select[:, 64:],
            "down": select[..., :64],
        }
        batch = Batch(
            torch.cat([g, u], dim=1).half(), torch.zeros(128, 1, dtype=torch.int32), torch.ones(128, 1)
        )
        expected = formula(g.double(), u.double())
        reference = _reference.moe(*batch, **weights, activation=activation)[:, :64]
        torch.testing.assert_close(reference, expected, rtol=1e-5, atol=1e-9)
        # One rounding to bfloat16 and two to float16. Near zero, the two GeGLUs differ by 4e-4 u.
        errors = (backend.run(weights, batch, activation=activation)[:, :64] - expected).abs()
        assert (~(errors <= 5e-3 * expected.abs() + 1e-4 * u.abs().clamp(min=1))).nonzero().tolist() == []

    @pytest.mark.parametrize(
        "name", ["swiglu_clamped", "swiglu_oai", "swiglu_step", "geglu_clamped", "relu2_clamped"]
    )
    @for_tokens(5, 300)
    @for_pairings([Pairing("mxfp4"), Pairing("fp8_block", "fp8_block")])
    def test_clamp_after_scales_and_biases(self, backend, pairing, num_tokens, name):
        case = moe_case(pairing, num_tokens, biases=True)
        case = with_activation(case.but(x=case.inputs[0] * (8 if name == "swiglu_oai" else 2)), name)
        case.check_on(backend)

    @for_tokens(3, 33, 1100)
    @for_pairings(of_floats(SAMPLE))  # Integers round a block's largest weight.
    def test_the_clamp_is_reached(self, backend, pairing, num_tokens):
        """A gate of 20 and an up of -30, which without the limit would give -600."""
        means = {"gate": 20, "up": -30, "down": 1}
        weights = {
            name: in_format(torch.full((1, 128, 128), mean / 128), pairing.format)
            for name, mean in means.items()
        }
        batch = Batch(
            torch.ones(num_tokens, 128, dtype=pairing.dtype),
            torch.zeros(num_tokens, 1, dtype=torch.int32),
            torch.ones(num_tokens, 1),
        )
        y = backend.run(
            weights,
            batch,
            activation=ms.Activation("swiglu", limit=10),
            input_format=pairing.input_format,
            input_scales=(1 / 6, 100 / 6) if pairing.input_format == "nvfp4" else None,
        )
        # Under a power of two, E4M3 has only 96 and 104, and E2M1 96 and 128.
        assert y.unique().tolist() == [-96 if pairing.input_format in ("mxfp8", "mxfp4") else -100]

    @for_tokens(5, 600)
    @for_pairings(SAMPLE)
    def test_without_a_gate(self, backend, pairing, num_tokens):
        with_activation(moe_case(pairing, num_tokens, biases=True), "relu2").check_on(backend)


@for_tokens(5, 90)
@for_pairings([*SAMPLE, Pairing("fp8_tensor")])
@for_both_layers
def test_biases(backend, make_case, pairing, num_tokens):
    make_case(pairing, num_tokens, biases=True).check_on(backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["gate_bias", "up_bias", "down_bias"])
def test_one_bias_alone(backend, name, dtype):
    plain, biased = (moe_case(Pairing("mxfp4"), 5, biases=biases) for biases in (False, True))
    case = plain.but(**{name: biased.arguments[name].to(dtype)})
    assert _reference.relative_l2(case.expected, plain.expected) > 0.1
    case.check_on(backend)
