project(
  'towercore',
  'c',
  version: '0.3.0',
  meson_version: '>=1.3',
  default_options: ['c_std=c11', 'warning_level=2', 'buildtype=release'],
)

# The C library. A program without Python takes `towercore_dep` from this as a subproject.
with_python = get_option('python').disable_auto_if(meson.is_subproject()).allowed()
if with_python
  add_languages('cython', native: false)
  py = import('python').find_installation(pure: false)
  library_type = 'shared_library'
elif meson.is_subproject()
  library_type = 'static_library'
else
  library_type = 'library'  # shared, static or both, as `default_library` says
endif

subdir('src/towercore/_kernels')
meson.override_dependency('towercore', towercore_dep)

if with_python
  subdir('src/towercore')
endif
