project('averaging', 'c', 'cython')

py = import('python').find_installation(pure: false)
towercore_include = run_command(
  py,
  '-c', 'import towercore; print(towercore.get_include())',
  check: true,
).stdout().strip()

py.extension_module('averaging', 'averaging.pyx', c_args: ['-I' + towercore_include])
