# Park idle values on the host where that is cheaper than computing them again.
version: 1
remat:
  budget: 30%
  offload: auto
  host_budget: 2GiB
