project('rod', 'c', 'cython')

py = import('python').find_installation(pure: false)
towercore_include = run_command(
  py,
  '-c', 'import towercore; print(towercore.get_include())',
  check: true,
).stdout().strip()

py.extension_module('rod', 'rod.pyx', c_args: ['-I' + towercore_include])
