"""Reads a share of a layer's routed experts, checking and converting a few matrices at a time."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch

from moesaic._modules.moe import MoE
from moesaic._settings.config import PLAIN_FORMATS
from moesaic._weights.experts import select_expert
from moesaic._weights.matrices import Matrices
from moesaic._weights.quantized import STORED_SCALE_FORMATS
from moesaic.checkpoints.config import ExpertsConfig
from moesaic.checkpoints.convert import EVERYTHING, convert, is_quantized_in_place, stack
from moesaic.checkpoints.families import Layout, Matrix
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.inputs import AUTO, choose_input_format
from moesaic.checkpoints.modules import StoredModule, find_key, in_order_of, read_module
from moesaic.checkpoints.share import WHOLE, Share, Split, find_share

T = TypeVar("T")
_LEAST_RUN_WEIGHTS = 1 << 23


class _Facts(NamedTuple):
    """Of a stored matrix. They hold no view of its file."""

    place: str
    kind: str | torch.dtype
    input_format: str | None
    input_scale: torch.Tensor | None
    has_bias: bool

    @classmethod
    def of(cls, stored: StoredModule) -> "_Facts":
        scale = None if stored.input_scale is None else stored.input_scale.clone()
        return cls(stored.place, stored.kind, stored.input_format, scale, stored.bias is not None)


class ExpertsReader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: ExpertsConfig,
        layouts: Sequence[Layout],
        device: torch.device,
        *,
        tp: Split = WHOLE,
        ep: Split = WHOLE,
    ) -> None:
        """The checkpoint has one of the `layouts`, whose names are whole. No file is opened yet."""
        self.config = config
        self._checkpoint = checkpoint
        self._layouts = layouts
        self._device = device
        self._tp, self._ep = tp, ep

    @property
    def modules(self) -> set[str]:
        """The stored modules that hold the share."""
        matrices = (getattr(self.layout, role) for role in self._roles)
        return {matrix.module.format(expert=idx) for matrix in matrices for idx in self._expert_ids}

    def stored_format(self, dtype: torch.dtype | None = None) -> str:
        """That of all the share's matrices, if a layer can run it. With `dtype`, plain ones become that."""
        kinds = {stored.kind: stored.place for stored in self._all_facts()}
        if dtype is not None and all(isinstance(kind, torch.dtype) for kind in kinds):
            return PLAIN_FORMATS[dtype]
        if len(kinds) > 1 or torch.float32 in kinds:
            raise ValueError(
                f"format is None, which keeps the stored format, but the experts of {self._checkpoint.name} "
                f"are {' and '.join(sorted(map(str, kinds)))}, and a layer runs one quantised format, BF16 "
                f'or FP16. Name a format to convert them to, such as "bf16". See {list(kinds.values())[-1]}.'
            )
        (kind,) = kinds
        return kind if isinstance(kind, str) else PLAIN_FORMATS[kind]

    def input_format(self, asked: str | None, format: str, gpu: str | None = None) -> str | None:
        """What the routed experts' inputs are rounded to, on the reader's device or on a named GPU."""
        modules = self._all_facts()
        own = {stored.input_format if stored.kind == format else None for stored in modules}
        unscaled = [stored.place for stored in modules if stored.input_scale is None]
        place = unscaled[0] if unscaled else modules[0].place
        own_format = own.pop() if len(own) == 1 else None
        if asked == AUTO and format == "int4" and self._cuts_groups():
            return None  # As for small groups that are stored so.
        return choose_input_format(asked, format, own_format, not unscaled, gpu or self._device, place)

    def moe(self, format: str, input_format: str | None, advance: Callable[[], None] = lambda: None) -> MoE:
        """The routed experts. `advance` is called once for each of their matrices."""
        share = self._share(format)
        input_format = self.input_format(input_format, format)
        input_scales = self._input_scales() if input_format in STORED_SCALE_FORMATS else None
        biases, expert_map = self.biases(format), share.expert_map(self.config.num_experts)

        def read(run: slice, take: Callable[..., T]) -> T:
            part = share._replace(experts=share.experts[run])
            arguments: dict[str, Any] = {
                role: self._stacked(role, format, part, advance) for role in self._roles
            }
            arguments |= {name: bias[run] for name, bias in biases.items() if bias is not None}
            if input_scales is not None:
                arguments["input_scales"] = [each[run] if each.dim() else each for each in input_scales]
            with self._blamed(part):
                return take(**arguments)

        first, *later = self._runs()
        build = partial(
            MoE, activation=self.config.activation, input_format=input_format, device=self._device
        )
        moe = read(first, build)
        with self._blamed(share):
            moe._grow(len(share.experts), expert_map)
        for run in later:
            read(run, partial(moe._write, run))
        return moe

    @contextmanager
    def _blamed(self, share: Share) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"Cannot load {self._experts_place(share)}: {error}") from error

    def _runs(self) -> list[slice]:
        """A large layer is packed a quarter at a time, so that it is never held twice.

        A run has two experts at least, since one input scale would be taken for that of them all.
        """
        count = len(self._expert_ids)
        num_runs = max(min(4, count // 2, self.num_weights // _LEAST_RUN_WEIGHTS), 1)
        return [
            slice(run.start, run.stop)
            for run in (Split(idx, num_runs).run_of(count) for idx in range(num_runs))
        ]

    def matrices(self, format: str, advance: Callable[[], None] = lambda: None) -> dict[str, Matrices]:
        """Under the names that `MoE` gives them, as are the biases."""
        return {role: self._stacked(role, format, self._share(format), advance) for role in self._roles}

    def biases(self, format: str) -> dict[str, torch.Tensor | None]:
        return {f"{role}_bias": self._biases(role, self._share(format)) for role in self._roles}

    @property
    def layer(self) -> int:
        return layer_of(self.layout.up.module)

    @property
    def num_matrices(self) -> int:
        return len(self._roles) * len(self._expert_ids)

    @property
    def num_weights(self) -> int:
        """Of whole matrices."""
        return self.num_matrices * self.config.expert_hidden * self.config.intermediate

    @property
    def _roles(self) -> tuple[str, ...]:
        return ("up", "down") if self.config.activation.kind == "relu2" else ("gate", "up", "down")

    @property
    def _expert_ids(self) -> range:
        return self._ep.run_of(self.config.num_experts)

    @cached_property
    def layout(self) -> Layout:
        def is_stored(layout: Layout) -> bool:
            modules = (getattr(layout, role).module for role in self._roles)
            return any(
                find_key(self._checkpoint, name.format(expert=self._expert_ids[0])) for name in modules
            )

        return next(filter(is_stored, self._layouts), self._layouts[0])

    def _cuts_groups(self) -> bool:
        """Whether any rank starts inside a group of 128, so that all ranks round alike."""
        splits = (Split(rank, self._tp.size) for rank in range(self._tp.size))
        return any(find_share(self.config, "int4", tp=split).channels.start % 128 for split in splits)

    def _share(self, format: str) -> Share:
        return find_share(self.config, format, tp=self._tp, ep=self._ep)

    def first_stored(self) -> StoredModule:
        return next(self._stored("up"))

    def stored_by_role(self) -> dict[str, list[StoredModule]]:
        return {role: list(self._stored(role)) for role in self._roles}

    def all_stored(self) -> list[StoredModule]:
        return [stored for role in self._roles for stored in self._stored(role)]

    @cached_property
    def _facts(self) -> dict[str, list[_Facts]]:
        """By role. Going through hundreds of matrices takes longer than a GPU takes to pack them."""
        return {role: list(map(_Facts.of, self._stored(role))) for role in self._roles}

    def _all_facts(self) -> list[_Facts]:
        return [facts for role in self._roles for facts in self._facts[role]]

    def _stored(self, role: str, ids: range | None = None) -> Iterator[StoredModule]:
        """The whole of one matrix, for each of these experts, or of the share's.

        Where down's inputs are reordered, so are the outputs of gate and up, and the two cancel.
        """
        ids = ids or self._expert_ids
        if role == "down" or not self.config.scheme.has_integers:
            return self._as_read(role, ids)
        return map(in_order_of, self._as_read(role, ids), self._as_read("down", ids))

    def _as_read(self, role: str, ids: range) -> Iterator[StoredModule]:
        matrix: Matrix = getattr(self.layout, role)
        stacked = None if matrix.is_per_expert else self._read(role)
        for idx in ids:
            stored = self._read(role, idx) if stacked is None else _select(stacked, idx)
            yield stored._replace(place=f"Expert {idx} of {stored.place}")

    def _read(self, role: str, expert_idx: int | None = None) -> StoredModule:
        """One expert's own module, or the one that holds them all."""
        config = self.config
        matrix: Matrix = getattr(self.layout, role)
        num_rows, k = oriented(role, config.intermediate, config.expert_hidden)
        experts = [config.num_experts] if expert_idx is None else []
        return read_module(
            self._checkpoint,
            config.scheme,
            matrix.module.format(expert=expert_idx),
            [*experts, matrix.part.num_parts * num_rows, k],
            part=matrix.part,
            is_transposed=matrix.is_transposed,
            needs_bias=config.has_biases,
            may_reorder=role == "down",
        )

    def _stacked(self, role: str, format: str, share: Share, advance: Callable[[], None]) -> Matrices:
        def converted() -> Iterator[tuple[str, Matrices]]:
            for stored in self._stored(role, share.experts):
                part = cuts(role, share.channels)
                yield stored.place, convert(stored.place, stored.weights, format, self._device, *part)
                advance()

        if (stacked := self._converted_at_once(role, format, share)) is None:
            stacked = stack(converted(), len(share.experts))
        else:
            for _ in share.experts:
                advance()
        self._checkpoint.release()
        return stacked

    def _converted_at_once(self, role: str, format: str, share: Share) -> Matrices | None:
        """Stacked experts, if that takes no more memory: between small calls, the other threads only spin."""
        if getattr(self.layout, role).is_per_expert or self.config.scheme.has_integers:
            return None
        stored = self._read(role)
        if isinstance(stored.weights, torch.Tensor):
            weights = stored.weights[share.experts.start : share.experts.stop]
            if is_quantized_in_place(weights, format, self._device):
                with suppress(ValueError):  # One at a time, the same error names its expert.
                    return convert(stored.place, weights, format, self._device, *cuts(role, share.channels))
        return None

    def _biases(self, role: str, share: Share) -> torch.Tensor | None:
        if not any(facts.has_bias for facts in self._facts[role]) or (role == "down" and self._tp.rank > 0):
            return None
        modules = list(self._stored(role))
        biases = [stored.bias.float() for stored in modules if stored.bias is not None]
        if len(biases) < len(modules):
            place = next(stored.place for stored in modules if stored.bias is None)
            raise ValueError(f"{place} has no bias, but other experts do. Use a whole checkpoint.")
        return torch.stack(biases)[:, cuts(role, share.channels)[0]]

    def _input_scales(self) -> tuple[torch.Tensor, torch.Tensor]:
        scales = {role: torch.stack(list(map(_input_scale, self._facts[role]))) for role in self._roles}
        first = torch.maximum(scales["up"], scales.get("gate", scales["up"]))  # The two see the same tokens.
        # One scale lets the layer round each token once. Ranks must agree on that, and see only their own.
        is_common = self._ep.size == 1 and bool((first == first[0]).all())
        return first[0] if is_common else first, scales["down"]

    def _experts_place(self, share: Share) -> str:
        keys = filter(None, (find_key(self._checkpoint, module) for module in self.modules))
        files = sorted({self._checkpoint.shard_names[key] for key in keys})
        block = self.layout.up.module.partition(".experts.")[0]
        counting = f", counted from expert {share.experts.start}" if share.experts.start else ""
        return f"the experts of {block} in {', '.join(files)} of {self._checkpoint.name}{counting}"


def layer_of(module: str) -> int:
    """The first number in its name, or -1 for a module outside the layers."""
    return int(number[1]) if (number := re.search(r"\.(\d{1,9})\.", module)) else -1


def oriented(role: str, intermediate: int, hidden: int) -> tuple[int, int]:
    """N and K."""
    return (hidden, intermediate) if role == "down" else (intermediate, hidden)


def cuts(role: str, channels: slice) -> tuple[slice, slice]:
    """Rows and columns."""
    return (EVERYTHING, channels) if role == "down" else (channels, EVERYTHING)


def _select(stacked: StoredModule, expert_idx: int) -> StoredModule:
    return stacked._replace(
        weights=select_expert(stacked.weights, expert_idx),
        input_scale=None if stacked.input_scale is None else stacked.input_scale[expert_idx],
        bias=None if stacked.bias is None else stacked.bias[expert_idx],
    )


def _input_scale(stored: _Facts) -> torch.Tensor:
    if stored.input_scale is None or not 0 < stored.input_scale < torch.inf:
        raise ValueError(
            f"{stored.place} has the input scale {stored.input_scale}, but needs a positive and finite one. "
            "Calibration may never have reached it. Pass input_format=None to keep 16-bit inputs."
        )
    return stored.input_scale
