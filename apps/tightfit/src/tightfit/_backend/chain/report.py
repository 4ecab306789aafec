"""The report of a step that ran as a chain."""

from collections import Counter
from dataclasses import replace

from tightfit._backend.chain.links import LinkGraph
from tightfit_chain import CHECKPOINT, Finished, Uncompiled
from tightfit_report import GraphReport, LinkReport


def explained(
    step: Finished, is_brief: bool = False
) -> tuple[tuple[GraphReport, ...], tuple[LinkReport, ...]]:
    """Returns each distinct plan that has a backward, and each link.

    Plans take seconds to explain. If `is_brief` there are none, and the links count all the FLOPs.
    """
    decision, plan = step.decision, step.decision.plan
    visits, calls, links = decision.situation.visits[:-1], Counter[object](), list[LinkReport]()
    graphs: dict[object, GraphReport] = {}
    for index, (visit, option) in enumerate(zip(visits, plan.options, strict=False)):
        subject, key = visit.subject, (option.plan, visit.sizes)
        activations, graph, why, flops, again = option.activations, None, "", 0, 0
        reruns = (activations == "recomputed") + plan.rebuilt[index + 1]
        if option.rerun:
            flops = again = reruns * option.rerun.flops
        if isinstance(subject, LinkGraph) and not is_brief:
            if key not in graphs:
                graphs[key] = subject.explain(option.plan, visit.sizes)
            calls[key], graph = calls[key] + 1, list(graphs).index(key)
        elif subject:
            offer = next(x for x in subject.ready(visit.sizes, False) if x.plan == option.plan)
            why, flops, again = subject.why, flops + offer.needs.flops, again + offer.recomputed
        if isinstance(subject, Uncompiled):
            activations = "recomputed" if option.plan == CHECKPOINT else "kept"
        is_kept = not (plan.rebuilt[index] or option.parks_input)
        forward, backward = decision.peaks[index]
        links.append(
            LinkReport(
                name=visit.place[0],
                graph=graph,
                why_uncompiled=why,
                activations=activations,
                input="kept" if is_kept else "rebuilt" if plan.rebuilt[index] else "parked",
                held_bytes=option.held + visit.input * is_kept,
                parked_bytes=option.parked,
                forward_peak=step.forward_peaks[index] if step.forward_peaks else forward,
                backward_peak=min(backward, step.peak),
                flops=flops,
                recomputed_flops=again,
            )
        )
    return tuple(replace(each, calls=calls[key]) for key, each in graphs.items()), tuple(links)
