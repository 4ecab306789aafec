# Use what the device has free, but leave room for optimizer state that does not exist yet.
#   tightfit run --spec examples/fill_the_device.yaml
version: 1
remat:
  budget: auto
  reserve: 256MiB # Adam's two moments take 8 bytes for each float32 parameter
