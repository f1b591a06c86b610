py.extension_module('core', 'core.pyx', kwargs: extension, subdir: 'towercore/_kernels/exchange')

py.install_sources(
  '__init__.py',
  'core.pyi',
  'deadlock.py',
  'failures.py',
  'halo_rules.py',
  'headers.py',
  'mismatch.py',
  'notes.py',
  'numba_type.py',
  'objects.py',
  'pickling.py',
  'row_rules.py',
  'sparse_shards.py',
  'stand_ins.py',
  subdir: 'towercore/_kernels/exchange',
)
