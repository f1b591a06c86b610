# Install the C library, or put towercore's source, or a link to it, at subprojects/towercore.
project('filter', 'c', default_options: ['c_std=c11', 'buildtype=release'])

executable('filter', 'filter.c', dependencies: dependency('towercore', fallback: 'towercore'))
