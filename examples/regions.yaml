# Inductor compiles only the activation functions; everything else runs ATen kernels.
#   tightfit run --spec examples/regions.yaml
version: 1
remat:
  budget: 60%
compile:
  compiler: regional
  regions:
    - name: activations
      modules: ["*layers.*"] # quoted, because * starts an alias in YAML
      ops: [gelu]
