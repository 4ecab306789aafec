"""Meters for a training step, workloads to run them on, and the peers to compare with."""

from tightfit_measure._catalog import WORKLOADS, load_family, load_workload
from tightfit_measure._families import FAMILIES
from tightfit_measure._gradients import check_gradients
from tightfit_measure._heap import heap_peak
from tightfit_measure._meters import Reading, peak, read, time_pairs
from tightfit_measure._peers import peer_step
from tightfit_measure._repeats import once_for_each_shape
from tightfit_measure._shapes import shapes_only
from tightfit_measure._torch import stock_backend
from tightfit_measure._tuning import Lora
from tightfit_measure._workload import Workload, WorkloadError

__all__ = [
    "FAMILIES",
    "WORKLOADS",
    "Lora",
    "Reading",
    "Workload",
    "WorkloadError",
    "check_gradients",
    "heap_peak",
    "load_family",
    "load_workload",
    "once_for_each_shape",
    "peak",
    "peer_step",
    "read",
    "shapes_only",
    "stock_backend",
    "time_pairs",
]
