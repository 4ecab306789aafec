"""The sentences that the text report and the web page share."""

from tightfit_remat import Offloaded, format_size
from tightfit_report import _stacks
from tightfit_report._chain import LinkReport
from tightfit_report._explain import CORRECTION, GraphReport
from tightfit_report._figures import Figures
from tightfit_report._footprint import highest, phases
from tightfit_report._units import format_flops, share

NO_STEP = "No training step has run yet."
_WORTH_SAYING = 0.1
"""The share of the peak that returned outputs may hold before a note suggests dropping them."""


def step_facts(report: Figures) -> dict[str, str]:
    budget, peak = report.budget, report.predicted_peak
    facts = {}
    if devices := " and ".join(sorted({graph.device for graph in report.graphs})):
        facts["Kernels"] = f"those of {devices}; another device has others, and other figures"
    if budget is not None:
        facts["Budget"] = format_size(budget)
    facts["Predicted peak"] = format_size(peak)
    if budget is not None:
        facts["Predicted peak"] += f": {_verdict(budget - peak)}"
    if report.floor is not None:
        facts["Floor"] = f"{format_size(report.floor)} ({report.floor} bytes)"
    if report.chain:
        facts |= _chain_facts(report)
    elif peak > (largest := max(graph.predicted_peak for graph in report.graphs)):
        facts["Outside the graph"] = (
            f"{format_size(peak - largest)} of that peak is not the largest graph's, but from "
            "other graphs, uncompiled code, the runtime"
        )
    if report.uncompiled_bytes:
        facts["Uncompiled code"] = f"{format_size(report.uncompiled_bytes)}, kept for backward"
    if report.engine_bytes:
        facts["Distributed engine"] = (
            f"about {format_size(report.engine_bytes)}, which a total counts"
        )
    facts |= _device_facts(report)
    if report.offloaded:
        facts |= _offload_facts(report.offloaded)
    if report.allocated_bytes is not None and report.reserved_bytes is not None:
        facts["The card so far"] = (
            f"at most {format_size(report.allocated_bytes)} allocated and "
            f"{format_size(report.reserved_bytes)} reserved, in {report.allocator}"
        )
    return facts


def _chain_facts(report: Figures) -> dict[str, str]:
    link = max(report.chain, key=_stacks.peak)
    side = "forward" if link.forward_peak > link.backward_peak else "backward"
    facts = {"Peak is in": f"the {side} of {link.name}"}
    if (rest := report.predicted_peak - _stacks.peak(link)) > 0:
        facts["Peak is in"] += f", with {format_size(rest)} that the chain's table does not count"
    facts["Extra compute"] = f"{report.extra_compute:.1%} of a plain step's FLOPs"
    if any(link.graph is None for link in report.chain):
        facts["Extra compute"] += "; those of uncompiled code are estimated"
    if parked := sum(link.parked_bytes for link in report.chain):
        facts["Parked"] = f"{format_size(parked)} of the links' inputs and activations, on the host"
    return facts


def _device_facts(report: Figures) -> dict[str, str]:
    footprint = report.footprint
    if not footprint.parameters:
        return {}
    facts = {"Parameters": format_size(footprint.parameters)}
    states = []
    if footprint.optimizer:
        states.append(f"{format_size(footprint.state)} for {footprint.optimizer}")
    if footprint.assumed_state:
        states.append(f"{format_size(footprint.assumed_state)} for AdamW, which is assumed")
    if states:
        facts["Optimizer state"] = ", and ".join(states)
    found = phases(footprint, report.predicted_peak)
    parts = highest(footprint, report.predicted_peak)
    most = sum(parts.values())
    facts["Whole device"] = f"{format_size(most)} at most"
    if footprint.total is not None:
        spare = footprint.total - footprint.margin - most
        facts["Whole device"] += f" of a total of {format_size(footprint.total)}: {_verdict(spare)}"
        if footprint.margin:
            facts["Whole device"] += f", after a margin of {format_size(footprint.margin)}"
    facts["  of which"] = ", ".join(f"{k} {format_size(size)}" for k, size in parts.items() if size)
    facts["  by phase"] = ", ".join(
        f"{phase.lower()} {format_size(sum(held.values()))}" for phase, held in found.items()
    )
    return facts


def _offload_facts(away: Offloaded) -> dict[str, str]:
    parts = {
        "weights": away.weights,
        "gradients": away.gradients,
        "optimizer state": away.state,
        "activations": away.parked,
    }
    listed = ", ".join(f"{what} {format_size(size)}" for what, size in parts.items() if size)
    steps = f" of {away.micro_batches} micro-batches" * (away.micro_batches > 1)
    hidden = share(away.copying_seconds - away.waiting_seconds, away.copying_seconds)
    return {
        "On the host": f"{format_size(away.host)}: {listed}",
        "Moved": (
            f"{format_size(away.fetched)} to the device and {format_size(away.sent)} from it in "
            f"each update{steps}, at {format_size(int(away.link_speed))}/s"
        ),
        "By the cost model": (
            f"compute hides {hidden} of the copying, and the job runs at "
            f"{share(away.fitting_seconds, away.seconds)} of the speed that it would if it fitted"
        ),
    }


def _verdict(spare: int) -> str:
    words = "fits, with {} to spare" if spare >= 0 else "DOES NOT FIT, by {}"
    return words.format(format_size(abs(spare)))


def uncompiled(report: Figures) -> list[str]:
    """Returns a line for each reason why links run uncompiled, with the names of those links."""
    reasons: dict[str, list[LinkReport]] = {}
    for link in report.chain:
        if link.graph is None:
            reasons.setdefault(" ".join(link.why_uncompiled.split()), []).append(link)
    return [
        f"Uncompiled in {_stacks.names(links)}: {why or 'no reason was recorded'}"
        for why, links in reasons.items()
    ]


def graph_heading(report: Figures, index: int) -> str:
    """Returns the heading of a graph's section. It is empty if the graph is the whole step."""
    place = f"{index + 1} of {len(report.graphs)}"
    if report.chain:
        blocks = _stacks.names(link for link in report.chain if link.graph == index)
        return f"Plan {place}" + (f", for {blocks}" if blocks else "")
    return f"Graph {place}" if len(report.graphs) > 1 else ""


def graph_facts(graph: GraphReport, *, in_chain: bool) -> dict[str, str]:
    plain = graph.flops - graph.recomputed_flops
    saved = format_size(graph.saved_bytes)
    facts = {}
    if in_chain:
        facts["Calls"] = f"{graph.calls} in each step; the figures below are for one call alone"
    facts["Chosen plan"] = (
        f"{format_size(graph.predicted_peak)}, at "
        f"{relative_cost(graph, graph.cost):.3f}x the fastest plan's cost"
    )
    if in_chain:  # The plan has no budget of its own, so its lower bound says nothing.
        facts["Saved"] = f"{saved} for backward; the chain's table says what becomes of it"
    else:
        gap = share(graph.cost - graph.lower_bound, graph.lower_bound)
        facts["Gap to the bound"] = f"its cost is {gap} above a lower bound on any plan's"
        facts["Kept"] = f"{saved}, from forward to backward"
    facts["Recomputed"] = (
        f"{format_flops(graph.recomputed_flops)}, "
        f"{share(graph.recomputed_flops, plain)} on top of {format_flops(plain)}"
    )
    if graph.calls > 1 and not in_chain:
        facts["Calls"] = f"{graph.calls} in each step run this plan"
    if split := [row for row in graph.decisions if row.action == "split"]:
        several = f"{len(split)} kinds of op run in chunks; the decisions list them"
        facts["Split"] = split[0].why if len({row.why for row in split}) == 1 else several
    if graph.regathered_bytes:
        facts["Gathered again"] = f"{format_size(graph.regathered_bytes)} of parameters"
    if offload := graph.offload:
        copying, waiting = offload.copying_seconds, offload.waiting_seconds
        facts["Parked"] = (
            f"{format_size(offload.parked_bytes)} at most, of a host budget of "
            f"{format_size(offload.host_budget)}"
        )
        facts["Transfers"] = (
            f"{format_size(offload.sent_bytes)} each way at {format_size(int(offload.link_speed))}"
            f"/s; by the cost model, compute hides {share(copying - waiting, copying)} of that time"
        )
    if graph.sizes:
        facts["Sizes"] = ", ".join(
            f"{name} = {size}" + (" (assumed)" if name in graph.unbounded else "")
            for name, size in graph.sizes.items()
        )
    return facts


def notes(report: Figures) -> list[str]:
    found = list(dict.fromkeys(reason for graph in report.graphs for reason in graph.unsplit))
    returned = _returned_bytes(report)
    if returned > _WORTH_SAYING * report.predicted_peak:
        found.append(
            f"Returned outputs other than the loss, such as logits, and their incoming gradients "
            f"hold {format_size(returned)}: {share(returned, report.predicted_peak)} of the peak. "
            'If the loss is among the outputs, pass outputs=["loss"]. If it is not, compute it in '
            "the compiled code and return only that."
        )
    if any(row.what == CORRECTION for graph in report.graphs for row in graph.live):
        peak = "A plan's peak" if report.chain else "The predicted peak"
        found.append(
            f"{peak} is read from the compiler's own buffers. The frontier, the "
            f"timeline and the rows are simulated, and {CORRECTION} is the difference at the peak."
        )
    return found


def _returned_bytes(report: Figures) -> int:
    """Returns the bytes of the step's outputs. Blocks and earlier graphs return activations."""
    if not report.chain:
        return report.graphs[-1].returned_bytes
    last = report.chain[-1]
    if last.graph is None or _stacks.is_block(last):
        return 0
    return report.graphs[last.graph].returned_bytes


def relative_cost(graph: GraphReport, cost: float) -> float:
    fastest = graph.frontier[0].cost
    return cost / fastest if fastest else 1.0
