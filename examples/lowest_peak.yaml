# The lowest peak that the planner can find, on ATen kernels: this needs no C++ compiler.
#   tightfit run --spec examples/lowest_peak.yaml
version: 1
remat:
  budget: min
  effort: 2.0 # let the planner try twice as many moves
compile:
  compiler: eager
