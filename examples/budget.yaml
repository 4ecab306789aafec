# The fastest step that holds half of what it would with no budget.
#   tightfit run --spec examples/budget.yaml
version: 1
remat:
  budget: 50%        # or a size (6GiB), min or auto
  max_recompute: 1.5 # never run more than 1.5 times a plain step's FLOPs
