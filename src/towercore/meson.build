py.install_sources(
  '__init__.pxd',
  '__init__.py',
  '__main__.py',
  '_checks.py',
  '_migration.py',
  '_old_names.py',
  '_process.py',
  '_quoting.py',
  '_replacement.py',
  'errors.py',
  'mpi.py',
  'numba.py',
  'packing.py',
  'partitioning.py',
  'py.typed',
  'reduction.py',
  'tracing.py',
  'views.pxd',
  subdir: 'towercore',
)

foreach folder : ['checkpoint', 'devices', 'distribute', 'grids', 'include', 'nn', 'strategies', 'torch']
  install_subdir(
    folder,
    install_dir: py.get_install_dir() / 'towercore',
    install_tag: 'python-runtime',
    exclude_directories: [
      '__pycache__',
      'cells/__pycache__',
      'interchange/__pycache__',
      'launch/__pycache__',
      'mpi/__pycache__',
      'interchange/onnx/__pycache__',
      'program/__pycache__',
      'serving/__pycache__',
    ],
  )
endforeach
