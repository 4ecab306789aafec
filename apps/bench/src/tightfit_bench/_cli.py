"""The list of commands. Each lives in the module that does its work."""

import typer

from . import (
    _draw,
    _finetune,
    _frontier,
    _jobs,
    _loss_head,
    _offload,
    _overhead,
    _peaks,
    _planning,
    _ranks,
    _regions,
    _replay,
    _sft,
    _solvers,
    _startup,
    _summary,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Measure tightfit beside its peers."""


app.command("jobs")(_jobs.jobs)
app.command("frontier")(_frontier.frontier)
app.command("show")(_summary.show)
app.command("draw")(_draw.draw)
app.command("finetune")(_finetune.finetune)
app.command("sft")(_sft.sft)
app.command("offload")(_offload.offload)
app.command("peaks")(_peaks.peaks)
app.command("loss-head")(_loss_head.loss_head)
app.command("ranks")(_ranks.ranks)
app.command("overhead")(_overhead.overhead)
app.command("planning")(_planning.planning)
app.command("startup")(_startup.startup)
app.command("regions")(_regions.regions)
app.command("replay")(_replay.replay)
app.command("solvers")(_solvers.solvers)
