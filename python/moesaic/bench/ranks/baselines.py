"""What the fused layer is held against, where ranks share one GPU. Each returns a launch for each call."""

from collections.abc import Callable
from functools import partial

import torch

from moesaic._calls.layer import Layer
from moesaic._native import lib
from moesaic.bench.ranks.cluster import Cluster, Tokens
from moesaic.bench.timing import Launch

Round = list[Tokens]  # Each rank's part in one call.


def one_rank(cluster: Cluster, rounds: list[Round], out: torch.Tensor) -> list[Launch]:
    """The whole GPU runs all the experts on all the tokens. `out` is [rank, T, H], here and below."""
    share = cluster.layers[0].experts
    layer = Layer(share._config._replace(num_experts=cluster.shape.num_experts), out.device, share._engine)
    rows = out.flatten(0, 1)
    workspace = out.new_empty(layer.workspace_bytes(len(rows), cluster.shape.top_k), dtype=torch.uint8)

    def launch(tokens: list[torch.Tensor]) -> None:
        lib.moe_run(layer.handles[out.dtype], cluster.whole, *tokens, None, rows, workspace)

    return [partial(launch, [torch.cat(parts) for parts in zip(*each, strict=True)]) for each in rounds]


def separate_steps(cluster: Cluster, rounds: list[Round], out: torch.Tensor) -> list[Launch]:
    """Each rank copies its batch to all, runs its layer on all that came, and adds up its own tokens' rows.

    Between steps, the ranks' streams wait for each other by events. torch's kernels may use any free SM.
    """
    num_ranks, top_k = len(cluster.layers), cluster.shape.top_k
    streams = [torch.cuda.Stream() for _ in cluster.layers]
    inboxes = [tensor.new_empty(num_ranks, num_ranks, *tensor.shape) for tensor in rounds[0][0]]  # [to, from]
    results = out.new_empty(num_ranks, *out.shape)
    sizes = (layer.experts.workspace_bytes(num_ranks * out.shape[1], top_k) for layer in cluster.layers)
    workspaces = [out.new_empty(size, dtype=torch.uint8) for size in sizes]
    firsts = rounds[0][0].topk_ids.new_tensor([layer.expert_ids.start for layer in cluster.layers])[
        :, None, None
    ]

    def dispatch(each: Round, rank: int) -> None:
        inboxes[0][:, rank].copy_(each[rank].x)
        torch.sub(each[rank].topk_ids, firsts, out=inboxes[1][:, rank])  # Other ranks' ids fall out of range.
        inboxes[2][:, rank].copy_(each[rank].topk_weights)

    def multiply(rank: int) -> None:
        cluster.layers[rank].experts(
            *(inbox[rank] for inbox in inboxes), out=results[rank], workspace=workspaces[rank]
        )

    def combine(rank: int) -> None:
        torch.sum(results[:, rank], 0, out=out[rank])

    def on_every_rank(step: Callable[[int], object], *, meets: bool) -> None:
        for rank, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                step(rank)
        for event in [stream.record_event() for stream in streams] if meets else []:
            for stream in streams:
                stream.wait_event(event)

    def launch(idx: int) -> None:
        main = torch.cuda.current_stream()
        for stream in streams if idx == 0 else []:
            stream.wait_stream(main)
        on_every_rank(partial(dispatch, rounds[idx]), meets=True)
        on_every_rank(multiply, meets=True)
        on_every_rank(combine, meets=False)
        for stream in streams if idx == len(rounds) - 1 else []:
            main.wait_stream(stream)

    return [partial(launch, idx) for idx in range(len(rounds))]
