foreach name : ['operands', 'pack', 'pack_general', 'partition', 'plain', 'plans', 'reduce', 'reduce_general', 'survey']
  py.extension_module(name, name + '.pyx', kwargs: extension, subdir: 'towercore/_kernels/ops')
  py.install_sources(name + '.pyi', subdir: 'towercore/_kernels/ops')
endforeach

py.install_sources('__init__.py', 'copy.py', subdir: 'towercore/_kernels/ops')
