"""`Config`. It is transformers' `quantization_config`, but defining it imports nothing of theirs."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from moesaic._settings.arguments import as_flag
from moesaic.checkpoints.dense import Conversion
from moesaic.integrations.transformers._version import require_transformers


@dataclass(frozen=True)
class Config:
    """Has transformers' own `from_pretrained` give a 16-bit checkpoint our expert and linear layers.

    Pass it as `quantization_config`. The arguments are those of `moesaic.from_pretrained`.
    """

    quant_method: ClassVar[str] = "moesaic"

    format: str | None = None
    dense_format: str | None = None
    input_format: str | None = "auto"
    batch_invariant: bool = False
    fuse_shared_experts: bool = False

    def __post_init__(self) -> None:
        conversion_of(self).check()
        as_flag("batch_invariant", self.batch_invariant)
        as_flag("fuse_shared_experts", self.fuse_shared_experts)
        require_transformers()
        import moesaic.integrations.transformers._quantizer  # noqa: F401  It registers itself.

    def to_dict(self) -> dict[str, Any]:
        """What transformers prints in the model's config."""
        return {"quant_method": self.quant_method, **asdict(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()  # This may be another process.


def conversion_of(config: Config) -> Conversion:
    return Conversion(config.format, config.dense_format, config.input_format)
