py.extension_module('core', 'core.pyx', kwargs: extension, subdir: 'towercore/_kernels/program')

py.install_sources('__init__.py', 'core.pyi', subdir: 'towercore/_kernels/program')
