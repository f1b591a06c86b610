foreach name : [
  'columns',
  'convert',
  'dlpack',
  'dtypes',
  'keys',
  'layout',
  'leaves',
  'memory',
  'overlap',
  'results',
  'trees',
]
  py.extension_module(name, name + '.pyx', kwargs: extension, subdir: 'towercore/_kernels/arrays')
  py.install_sources(name + '.pyi', subdir: 'towercore/_kernels/arrays')
endforeach

py.install_sources(
  '__init__.py',
  'aliasing.py',
  'bare.py',
  'constants.py',
  'containers.py',
  'equality.py',
  'foreign.py',
  'meaning.py',
  'python_numbers.py',
  'records.py',
  'sparse.py',
  'units.py',
  'widening.py',
  subdir: 'towercore/_kernels/arrays',
)
