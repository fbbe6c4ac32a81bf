"""The linear layer, as a torch module."""

from collections.abc import Sequence

import torch
from torch.compiler import is_compiling

from moesaic._calls.layer import Tokens
from moesaic._calls.ops import traced_output, traced_tokens
from moesaic._calls.plan import MAX_PLAIN_KERNEL_TOKENS, Plan, torch_plan
from moesaic._modules.packed import PackedModule, blame_arguments, choose_device, frozen
from moesaic._settings.arguments import as_integer
from moesaic._settings.config import PLAIN_FORMATS, LinearConfig
from moesaic._weights.matrices import InputScale, LinearWeights, Matrices, moved

_ROW_ALIGNMENT = 16  # Bytes. The kernel copies a plain matrix's rows in pieces of this size.


class Linear(PackedModule[LinearConfig]):
    """y = x W^T + bias, for inference. On a GPU, a call is one kernel launch.

    With plain 16-bit weights, batches of more than a few tokens go to torch's own product: cuBLAS on a
    GPU, and oneDNN on a CPU that has AMX. It reads the same copy of the weights.

    Args:
        weight: [N, K], a QuantizedTensor or a plain bfloat16 or float16 tensor. Or a list of such parts
            along N, in one format, each of which keeps its own scales.
        bias: Floating-point [N].
        input_format: What the tokens are rounded to. None keeps 16 bits.
        input_scale: For nvfp4 and fp8_tensor inputs: the scale that multiplies on decoding.
        device: Where the layer lives. The default is where the weights are.
        engine: As for MoE. Naming one also keeps every batch away from torch.
        max_sms: The most SMs of a GPU that a call may occupy. It keeps every batch away from torch too.
        batch_invariant: As for MoE. So does this.

    Attributes:
        packed: uint8 [1, bytes]: the bias, the scales, and the only copy of quantised weights.
        weight: Plain weights, or None. They share the given tensor's memory if its rows are contiguous and
            start and end on multiples of 16 bytes. Otherwise they are a copy, with its rows padded by zeros.
    """

    weight: torch.nn.Parameter | None
    _torch_bias: torch.nn.Parameter | None  # In the weights' type, as torch's product needs it.

    def __init__(
        self,
        weight: Matrices | Sequence[Matrices],
        *,
        bias: torch.Tensor | None = None,
        input_format: str | None = None,
        input_scale: InputScale | None = None,
        device: torch.device | str | int | None = None,
        engine: str | None = None,
        max_sms: int | None = None,
        batch_invariant: bool = False,
    ) -> None:
        weights = LinearWeights(weight, bias, input_scale)
        device = choose_device(device, weights.parts)
        super().__init__(
            weights.config(input_format), device, engine, max_sms, batch_invariant=batch_invariant
        )
        self._layer.pack(weights, self.packed)

        self.register_parameter("weight", None)
        self.register_parameter("_torch_bias", None)
        if self.format in PLAIN_FORMATS.values():
            self.weight = frozen(_aligned(self._joined(weights)))
            if weights.bias is not None:
                self._torch_bias = frozen(weights.bias.to(self.weight, copy=True))

    @property
    def in_features(self) -> int:
        return self._config.in_features

    @property
    def out_features(self) -> int:
        return self._config.out_features

    def forward(
        self, x: Tokens, *, out: torch.Tensor | None = None, workspace: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Runs on torch's current stream.

        Args:
            x: bfloat16 or float16 [..., K], or a QuantizedTensor [T, K] in the layer's `input_format`.
            out: [..., N], of the type of `x`. For quantised tokens: float16, or by default bfloat16.
            workspace: At least `workspace_bytes` contiguous bytes, lent for this call and holding anything.
        """
        # Straight from the module's table, which is a microsecond quicker than through its attributes.
        state = self._parameters
        packed, weight, bias = state["packed"], state["weight"], state["_torch_bias"]
        if is_compiling():
            out = traced_output(x, out, self._config.out_features)
            torch.ops.moesaic.linear(
                self._layer.recipe_text, packed, weight, bias, *traced_tokens(x), out, workspace
            )
            return out
        try:
            return self._layer.run_linear(packed, weight, bias, x, out, workspace)
        except Exception:
            blame_arguments(x, out, workspace)
            raise

    def load_weights(
        self,
        weight: Matrices | Sequence[Matrices],
        *,
        bias: torch.Tensor | None = None,
        input_scale: InputScale | None = None,
    ) -> None:
        """Replaces the weights in place, so captured graphs see the new ones. A refusal changes nothing.

        The format, the shape, the number of parts and whether there is a bias stay as they were built. Plain
        weights that share memory with the tensor first given overwrite that too.
        """
        weights = LinearWeights(weight, bias, input_scale)
        # Memory is taken before anything is written. Weights that do not fit are left for pack() to refuse.
        fits = weights.config(self.input_format) == self._config and all(
            isinstance(part, torch.Tensor) and part.shape[1] == self.in_features for part in weights.parts
        )
        joined = self._joined(weights) if fits else None
        bias = moved(weights.bias, self._layer.device)
        self._layer.pack(weights, self.packed)
        with torch.inference_mode():  # In which any tensor may be written, however it was made.
            if self.weight is not None and joined is not None:
                self.weight[:, : self.in_features] = joined
            if self._torch_bias is not None and bias is not None:
                self._torch_bias.copy_(bias)

    def plan(self, num_tokens: int) -> Plan:
        """How a batch of this size runs."""
        plan = self._layer.plan(as_integer("num_tokens", num_tokens), 1)
        return torch_plan(self.workspace_bytes(num_tokens)) if self._layer.uses_torch(num_tokens) else plan

    def workspace_bytes(self, num_tokens: int) -> int:
        """Enough for this many tokens or fewer, of any type."""
        num_tokens = as_integer("num_tokens", num_tokens)
        return self._layer.workspace_bytes(
            MAX_PLAIN_KERNEL_TOKENS if self._layer.uses_torch(num_tokens) else num_tokens, 1
        )

    def _joined(self, weights: LinearWeights) -> torch.Tensor:
        """Plain parts, as one matrix on the layer's device."""
        parts = [part.to(self._layer.device) for part in weights.parts if isinstance(part, torch.Tensor)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def is_aligned(matrix: torch.Tensor) -> bool:
    """Whether the kernel can read plain weights where they are."""
    k, (row_stride, column_stride) = matrix.shape[1], matrix.stride()
    piece = _ROW_ALIGNMENT // matrix.element_size()
    has_whole_pieces = column_stride == 1 and k % piece == 0 and row_stride % piece == 0
    return has_whole_pieces and row_stride >= k and matrix.data_ptr() % _ROW_ALIGNMENT == 0


def _aligned(matrix: torch.Tensor) -> torch.Tensor:
    """The matrix itself if the kernel can read it, and otherwise a padded copy."""
    if is_aligned(matrix):
        return matrix
    (num_rows, k), piece = matrix.shape, _ROW_ALIGNMENT // matrix.element_size()
    padded = matrix.new_zeros(num_rows, k + -k % piece)
    padded[:, :k] = matrix
    return padded
