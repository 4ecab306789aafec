# Use the whole device. Gradients, accumulation and AdamW's state are planned for.
# For a size of your own, put `total: 24GiB` in place of both keys.
#   tightfit run --spec examples/fill_the_device.yaml
version: 1
remat:
  budget: auto
  reserve: 256MiB # optional: left free, such as for another process
