"""tightfit beside its peers. A command-line program: run `python -m tightfit_bench --help`."""
