"""The layers and batch sizes that are measured."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

EXPERTS, LINEARS = "experts", "linears"  # The kinds of layer. As a shape's name, each stands for its grid.
BLOCKS = "blocks"  # A further kind, which --block asks for.


@dataclass(frozen=True)
class ExpertShape:
    kind: ClassVar[str] = EXPERTS
    activation: ClassVar[str] = "swiglu"  # With seeded weights.

    name: str
    hidden: int
    intermediate: int
    num_experts: int
    top_k: int

    @property
    def in_features(self) -> int:
        return self.hidden

    @property
    def out_features(self) -> int:
        return self.hidden

    @property
    def num_ids(self) -> int:
        """How many experts a token chooses among."""
        return self.num_experts

    @property
    def expert_weights(self) -> int:
        """How many weights one expert has."""
        return 3 * self.hidden * self.intermediate

    def __str__(self) -> str:
        return f"{self.name}: {self.num_experts} experts of {self.hidden} x {self.intermediate}"


@dataclass(frozen=True)
class UngatedShape(ExpertShape):
    activation: ClassVar[str] = "relu2"

    @property
    def expert_weights(self) -> int:
        return 2 * self.hidden * self.intermediate

    def __str__(self) -> str:
        return f"{super().__str__()}, without a gate"


@dataclass(frozen=True)
class RankShape(ExpertShape):
    """One expert-parallel rank. It sees every token, and holds the last `num_experts` of the model's."""

    total_experts: int

    @property
    def num_ids(self) -> int:
        return self.total_experts

    def __str__(self) -> str:
        return f"{super().__str__()}, out of {self.total_experts}"


@dataclass(frozen=True)
class BlockShape(ExpertShape):
    """With its router, and any shared experts."""

    kind: ClassVar[str] = BLOCKS

    shared_intermediate: int = 0
    shared_format: str | None = None  # WEIGHTS or WEIGHTS:INPUTS. None stands for the routed experts'.

    @property
    def routed(self) -> ExpertShape:
        return ExpertShape(self.name, self.hidden, self.intermediate, self.num_experts, self.top_k)

    @property
    def shared(self) -> ExpertShape:
        return ExpertShape(f"the shared experts of {self.name}", self.hidden, self.shared_intermediate, 1, 1)

    def sharing(self, intermediate: int, format: str | None) -> "BlockShape":
        return replace(self, shared_intermediate=intermediate, shared_format=format) if intermediate else self

    def __str__(self) -> str:
        shared = f" and a shared one of {self.shared_intermediate}" if self.shared_intermediate else ""
        return f"{super().__str__()}, with their router{shared}"


@dataclass(frozen=True)
class LinearShape:
    """It is measured as one expert that every token hits."""

    kind: ClassVar[str] = LINEARS
    num_experts: ClassVar[int] = 1
    top_k: ClassVar[int] = 1

    name: str
    out_features: int
    in_features: int

    @property
    def expert_weights(self) -> int:
        return self.out_features * self.in_features

    def __str__(self) -> str:
        return f"{self.name}: linear, from {self.in_features} to {self.out_features}"


Shape = ExpertShape | LinearShape


@dataclass(frozen=True)
class Grid:
    shapes: tuple[str, ...]
    tokens: tuple[int, ...]


SHAPES = {
    shape.name: shape
    for shape in (
        ExpertShape("granite-3.1-1b", hidden=1024, intermediate=512, num_experts=32, top_k=8),
        ExpertShape("qwen3.5-397b-tp4", hidden=4096, intermediate=256, num_experts=512, top_k=10),
        ExpertShape("qwen3-30b-a3b", hidden=2048, intermediate=768, num_experts=128, top_k=8),
        ExpertShape("qwen3.5-35b-a3b", hidden=2048, intermediate=512, num_experts=256, top_k=8),
        ExpertShape("deepseek-v3-ep8", hidden=7168, intermediate=2048, num_experts=32, top_k=8),
        ExpertShape("gpt-oss-120b", hidden=2880, intermediate=2880, num_experts=128, top_k=4),
        RankShape("deepseek-v3-rank", 7168, 2048, num_experts=32, top_k=8, total_experts=256),
        ExpertShape("deepseek-v3", hidden=7168, intermediate=2048, num_experts=256, top_k=8),
        ExpertShape("deepseek-v4-flash", hidden=4096, intermediate=2048, num_experts=256, top_k=6),
        ExpertShape("deepseek-v4-pro", hidden=7168, intermediate=3072, num_experts=384, top_k=6),
        ExpertShape("kimi-k2", hidden=7168, intermediate=2048, num_experts=384, top_k=8),
        ExpertShape("qwen3.5-397b", hidden=4096, intermediate=1024, num_experts=512, top_k=10),
    )
}

# The shapes whose models have the block that seeded weights make, with their shared experts' size.
BLOCK_SHAPES = {
    "granite-3.1-1b": 0,
    "qwen3-30b-a3b": 0,
    "qwen3.5-35b-a3b": 512,
    "qwen3.5-397b-tp4": 256,
    "qwen3.5-397b": 1024,
}

DEFAULT_RUN_SHAPE = "granite-3.1-1b"

RANKS = "ranks"

SWEEP = "sweep"  # Among the batch sizes, it stands for these.
SWEEP_TOKENS = tuple(2**power for power in range(13))

# By the type of device, or RANKS, and then by the kind of layer.
GRIDS = {
    RANKS: {
        EXPERTS: Grid(
            shapes=("deepseek-v3", "deepseek-v4-flash", "deepseek-v4-pro", "kimi-k2", "qwen3.5-397b"),
            tokens=(8, 64, 512, 8192),
        ),
    },
    "cuda": {
        EXPERTS: Grid(
            shapes=("qwen3.5-397b-tp4", "qwen3-30b-a3b", "deepseek-v3-ep8", "gpt-oss-120b"),
            tokens=(1, 8, 64, 512, 4096),
        ),
        LINEARS: Grid(shapes=("7168x2048", "4096x4096", "24576x4096", "512x4096"), tokens=(1, 16, 128, 4096)),
    },
    "cpu": {
        EXPERTS: Grid(shapes=("qwen3-30b-a3b",), tokens=(1, 8)),
        LINEARS: Grid(shapes=("4096x4096",), tokens=(1, 16)),
    },
}


BLOCK_GRIDS = {
    "cuda": Grid(("qwen3-30b-a3b", "qwen3.5-35b-a3b", "qwen3.5-397b-tp4"), tokens=(1, 8, 16, 64, 512, 4096)),
    "cpu": Grid(("qwen3.5-35b-a3b",), tokens=(1, 8)),
}


def find_blocks(names: Sequence[str], shared_format: str | None) -> list[BlockShape]:
    blocks = [_find_block(name, shared_format) for name in names]
    if shared_format is not None and not any(block.shared_intermediate for block in blocks):
        raise ValueError(
            f"--shared-format is {shared_format}, but {names[0]} has no shared experts. Leave it out."
        )
    return blocks


def _find_block(name: str, shared_format: str | None) -> BlockShape:
    if name in BLOCK_SHAPES:
        routed, shared_intermediate = find_shape(name), BLOCK_SHAPES[name]
    elif sizes := re.fullmatch(r"([0-9]+x[0-9]+x[0-9]+-top[0-9]+)(?:\+([0-9]+))?", name):
        routed, shared_intermediate = find_shape(sizes[1]), int(sizes[2] or 0)
    else:
        raise ValueError(
            f"There is no block {name!r}. Choose from {', '.join(BLOCK_SHAPES)}, or give one as ExHxI-topK, "
            "with +S after it for a shared expert of intermediate size S."
        )
    assert isinstance(routed, ExpertShape)
    shape = BlockShape(name, routed.hidden, routed.intermediate, routed.num_experts, routed.top_k)
    return shape.sharing(shared_intermediate, shared_format)


def find_shape(name: str) -> Shape:
    if sizes := re.fullmatch(r"([0-9]+)x([0-9]+)", name):
        return LinearShape(name, out_features=int(sizes[1]), in_features=int(sizes[2]))
    if sizes := re.fullmatch(r"(?:([0-9]+)of)?([0-9]+)x([0-9]+)x([0-9]+)-top([0-9]+)", name):
        num_experts, hidden, intermediate, top_k = map(int, sizes.groups()[1:])
        if top_k > num_experts:
            raise ValueError(
                f"{name} chooses {top_k} of {num_experts} experts. Choose no more than there are."
            )
        if sizes[1] is None:
            return ExpertShape(name, hidden, intermediate, num_experts, top_k)
        if int(sizes[1]) > num_experts:
            raise ValueError(
                f"{name} holds {sizes[1]} of {num_experts} experts. Hold no more than there are."
            )
        return RankShape(name, hidden, intermediate, int(sizes[1]), top_k, total_experts=num_experts)
    if name not in SHAPES:
        raise ValueError(
            f"There is no shape {name!r}. Choose from {', '.join(SHAPES)}, or give a linear layer as NxK, "
            "experts as ExHxI-topK, or a rank's L of them as LofExHxI-topK."
        )
    return SHAPES[name]


def find_shapes(names: list[str], grids: dict[str, Grid]) -> list[Shape]:
    """The name of a grid stands for its shapes, and no names for all grids. Each shape counts once."""
    groups = (grids[name].shapes if name in grids else [name] for name in names or grids)
    return list(dict.fromkeys(find_shape(name) for group in groups for name in group))
