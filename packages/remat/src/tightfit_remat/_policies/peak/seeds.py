"""Where the `peak` policy's descents start: minimum cuts of `cost + price x saved bytes`.

Each price gives the set of saved values that is best at that price, so the seeds lie on the convex
hull of cost against saved bytes, as far as the cut's model of fusion is right. Saved bytes are not
the peak, and a cut recomputes each op at most once: the descent makes up for both.
"""

import numpy as np

from tightfit_remat._arrays.arrange import Arranger
from tightfit_remat._arrays.costs import Floats
from tightfit_remat._arrays.cut import Cutter
from tightfit_remat._arrays.lifetimes import Lifetimes
from tightfit_remat._arrays.tables import Tables

_PRICES = 12
"""Prices per byte, spaced geometrically from 0 to 64 times the average. Many give the same cut."""


def seeds_of(tables: Tables) -> list[Lifetimes]:
    """Returns the corners of the trade-off between cost and saved bytes, cheapest first."""
    cutter, arranger = Cutter(tables), Arranger(tables)
    rerun, keep = _prices(tables, arranger.arrange(np.zeros_like(tables.backward)))
    dearest = float(tables.op_cost.sum() / max(tables.saving_bytes.sum(), 1))
    cheapest = float(tables.load_cost.sum() / max(tables.bytes.sum(), 1))
    rates = [0.0, *np.geomspace(cheapest + 1e-30, 64 * dearest + 1e-30, _PRICES - 1)]
    found: dict[bytes, Lifetimes] = {}
    for rate in rates:
        late, _ = cutter.cut(rerun, keep + rate * tables.saving_bytes)
        lifetimes = arranger.arrange(late)
        found.setdefault(lifetimes.sequence.tobytes(), lifetimes)
    return list(found.values())


def _prices(tables: Tables, plain: Lifetimes) -> tuple[Floats, Floats]:
    """Returns the extra cost of running each op in backward, and of saving each storage."""
    read, reader = tables.edges
    stored_in_forward, stored_in_backward = np.zeros((2, len(tables.maker)), bool)
    stored_in_forward[read[tables.forward[reader] & ~tables.fusible[reader]]] = True
    stored_in_backward[read[tables.backward[reader] & ~tables.fusible[reader]]] = True
    crossing = (plain.read_at <= plain.boundary) & (
        plain.kernel[plain.read_at] != plain.kernel[plain.born[plain.read_copy]]
    )
    stored_in_forward[plain.storage[plain.read_copy[crossing]]] = True
    rerun = np.where(tables.forward, tables.op_cost, 0)
    np.add.at(rerun, tables.maker, np.where(stored_in_backward, tables.store_cost, 0))
    rerun[tables.once] = np.inf
    # Save a checkpoint's inputs. Recomputing them would recompute all earlier checkpoints at once.
    rerun[[i for i, op in enumerate(tables.problem.ops) if op.feeds_checkpoint and not op.tag]] = (
        np.inf
    )
    rerun[tables.boundary_mark] = 0
    keep = tables.load_cost * (tables.saving_bytes > 0) * (1 + tables.volatile)
    keep += np.where(stored_in_forward, 0, tables.store_cost / 2)
    keep[tables.never_saved] = np.inf
    return rerun, keep
