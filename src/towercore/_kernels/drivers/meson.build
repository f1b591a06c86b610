array_drivers = files(
  'api.c',
  'leaves.c',
  'overlap.c',
  'partition.c',
  'ranges.c',
  'reduce.c',
  'reduce_leaf.c',
  'reduce_rules.c',
  'status.c',
  'strided.c',
  'team.c',
  'transfer.c',
)

collective_drivers = files(
  'all_reduce.c',
  'ghosts.c',
  'halos.c',
  'host_sums.c',
  'link.c',
  'link_memory.c',
  'pipes.c',
  'plans.c',
  'routes.c',
  'rows.c',
  'span.c',
  'sums.c',
  'tower_calls.c',
)

nn_drivers = files(
  'cell_gradients.c',
  'cell_step.c',
  'cell_weights.c',
  'lanes.c',
  'matmul.c',
  'program.c',
  'program_memory.c',
  'recurrent.c',
  'relay.c',
  'training.c',
)
