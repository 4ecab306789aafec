from collections.abc import Iterator

from torch.fx import GraphModule


def split_loss(joint: GraphModule, *, num_fwd_outputs: int) -> Iterator[GraphModule]:
    yield from ()
