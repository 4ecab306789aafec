"""Records and replays boxed callables in one arena, on CUDA and on CPU."""

from tightfit_graphtree._graph import UncapturedWarning
from tightfit_graphtree._tree import Tree, wrap

__all__ = ["Tree", "UncapturedWarning", "wrap"]
