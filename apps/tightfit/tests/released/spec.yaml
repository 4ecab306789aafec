version: 1
graph: {dump: graphs, dump_inputs: true}
remat:
  budget: auto
  reserve: 2GiB
  max_sizes: {input_ids: [8, null]}
  max_recompute: 1.5
  effort: 2
  split_loss: false
  cost: flops
  regather: never
compile:
  compiler: regional
  inductor_configs: {max_fusion_size: 32}
  regions: [{modules: ["*.mlp"], ops: [softmax], name: mlp}]
runtime: {kind: graph_tree}
