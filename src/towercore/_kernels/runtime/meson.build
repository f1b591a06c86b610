foreach name : ['capi', 'census', 'guard', 'launcher', 'search', 'sync', 'threads']
  py.extension_module(name, name + '.pyx', kwargs: extension, subdir: 'towercore/_kernels/runtime')
  py.install_sources(name + '.pyi', subdir: 'towercore/_kernels/runtime')
endforeach

py.install_sources('__init__.py', subdir: 'towercore/_kernels/runtime')
