"""Where each family of models keeps an expert layer, and what its config calls the sizes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Matrix:
    """Where one of an expert's three matrices is stored.

    A key with `{expert}` in it names one [N, K] tensor for each expert, and any other key one
    [E, N, K] tensor. Either may hold several matrices, one after another along N.
    """

    key: str
    part_idx: int = 0
    num_parts: int = 1

    @property
    def is_per_expert(self) -> bool:
        return "{expert}" in self.key


@dataclass(frozen=True)
class Family:
    prefix: str  # Of every tensor's key below.
    router: str
    gate: Matrix
    up: Matrix
    down: Matrix
    num_experts_keys: tuple[str, ...]  # The first that the config has.
    intermediate_key: str
    renormalize_key: str | None = None  # Without one, the chosen experts' weights always add up to 1.
    dense_layers_key: str | None = None  # Lists layers that have no experts.
    sparse_step_key: str | None = None  # Only every so many layers has experts.


# By `model_type`.
FAMILIES = {
    "granitemoe": Family(
        prefix="model.layers.{layer}.block_sparse_moe.",
        router="router.layer.weight",
        gate=Matrix("input_linear.weight", part_idx=0, num_parts=2),
        up=Matrix("input_linear.weight", part_idx=1, num_parts=2),
        down=Matrix("output_linear.weight"),
        num_experts_keys=("num_local_experts",),
        intermediate_key="intermediate_size",
    ),
    "qwen3_moe": Family(
        prefix="model.layers.{layer}.mlp.",
        router="gate.weight",
        gate=Matrix("experts.{expert}.gate_proj.weight"),
        up=Matrix("experts.{expert}.up_proj.weight"),
        down=Matrix("experts.{expert}.down_proj.weight"),
        num_experts_keys=("num_experts", "num_local_experts"),
        intermediate_key="moe_intermediate_size",
        renormalize_key="norm_topk_prob",
        dense_layers_key="mlp_only_layers",
        sparse_step_key="decoder_sparse_step",
    ),
}
