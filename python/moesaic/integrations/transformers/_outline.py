"""The layers that `from_pretrained` would build, for the commands. Importing this needs no transformers."""

from typing import TYPE_CHECKING

import torch

from moesaic.checkpoints.dense import Conversion
from moesaic.checkpoints.experts import ExpertsReader
from moesaic.checkpoints.files import Checkpoint
from moesaic.integrations.transformers._version import require_transformers

if TYPE_CHECKING:
    from moesaic.integrations.transformers._replacement import Replacement


def find_layers(checkpoint: Checkpoint) -> "Replacement":
    """No weight is read."""
    require_transformers()
    from moesaic.integrations.transformers._replacement import Replacement
    from moesaic.integrations.transformers._skeleton import build_skeleton, model_config

    skeleton = build_skeleton(checkpoint, model_config(checkpoint), torch.bfloat16)
    return Replacement(skeleton, checkpoint, Conversion(), torch.bfloat16)


def expert_readers(checkpoint: Checkpoint, device: torch.device) -> list[ExpertsReader]:
    return list(find_layers(checkpoint).expert_readers(device).values())
