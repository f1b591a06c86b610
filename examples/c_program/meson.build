# Put towercore's source, or a link to it, at subprojects/towercore.
project('channels', 'c', default_options: ['c_std=c11', 'buildtype=release'])

executable('channels', 'channels.c', dependencies: dependency('towercore', fallback: 'towercore'))
