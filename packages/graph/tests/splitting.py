"""Runs a function through plain AOTAutograd, split by a schedule that a test chooses."""

from types import SimpleNamespace

from functorch.compile import aot_function, make_boxed_func

from tightfit_graph import Schedule, emit, extract


def as_traced(problem):
    return Schedule(tuple(range(len(problem.ops))), problem.boundary)


def everything_thrice(problem):
    """Backward starts by running all of the forward that may be repeated, two more times."""
    again = [i for i, op in enumerate(problem.ops[: problem.boundary]) if not op.once]
    ops = list(range(len(problem.ops)))
    ops[problem.boundary : problem.boundary] = 2 * again
    return Schedule(tuple(ops), problem.boundary)


def split(function, choose=as_traced, dynamic=False, **options):
    """The compiled function, and a record that its first call fills in."""
    seen = SimpleNamespace()

    def partition(joint, _, *, num_fwd_outputs, **__):
        seen.joint, seen.problem = joint, extract(joint, num_fwd_outputs=num_fwd_outputs)
        schedule = choose(seen.problem)
        graphs = emit(joint, seen.problem, schedule, num_fwd_outputs=num_fwd_outputs, **options)
        seen.forward, seen.backward = graphs
        for graph in graphs:
            graph.graph.lint()
        return graphs

    compiled = aot_function(
        function,
        fw_compiler=lambda graph, _: make_boxed_func(graph),
        partition_fn=partition,
        dynamic=dynamic,
        keep_inference_input_mutations=True,
    )
    return compiled, seen


def op(problem, target):
    return next(op for op in problem.ops if op.target == target)


def calls(graph, target):
    return sum(node.target is target for node in graph.graph.nodes)
