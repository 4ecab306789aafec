# One set of saved values, as with torch's activation_memory_budget. It promises no peak.
#   tightfit run --spec examples/min_cut.yaml
version: 1
remat:
  policy: min_cut
  saved_ratio: 0.5 # 0 saves only the inputs, 1 is the fastest cut
  solver: dp
  cost: flops
compile:
  compiler: eager
