"""The layers and batch sizes that are measured."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    name: str
    hidden: int
    intermediate: int
    num_experts: int
    top_k: int

    @property
    def expert_weights(self) -> int:
        """How many weights one expert has."""
        return 3 * self.hidden * self.intermediate

    def flops(self, num_tokens: int) -> int:
        return 2 * self.expert_weights * self.top_k * num_tokens


@dataclass(frozen=True)
class Grid:
    shapes: tuple[str, ...]
    tokens: tuple[int, ...]


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("granite-3.1-1b", hidden=1024, intermediate=512, num_experts=32, top_k=8),
        Shape("qwen3.5-397b-tp4", hidden=4096, intermediate=256, num_experts=512, top_k=10),
        Shape("qwen3-30b-a3b", hidden=2048, intermediate=768, num_experts=128, top_k=8),
        Shape("deepseek-v3-ep8", hidden=7168, intermediate=2048, num_experts=32, top_k=8),
        Shape("gpt-oss-120b", hidden=2880, intermediate=2880, num_experts=128, top_k=4),
    )
}

DEFAULT_RUN_SHAPE = "granite-3.1-1b"

# By the type of device.
DEFAULT_GRIDS = {
    "cuda": Grid(
        shapes=("qwen3.5-397b-tp4", "qwen3-30b-a3b", "deepseek-v3-ep8", "gpt-oss-120b"),
        tokens=(1, 8, 64, 512, 4096),
    ),
    "cpu": Grid(shapes=("qwen3-30b-a3b",), tokens=(1, 8)),
}


def find_shape(name: str) -> Shape:
    if name not in SHAPES:
        raise ValueError(f"There is no shape {name!r}. Choose from {', '.join(SHAPES)}.")
    return SHAPES[name]
