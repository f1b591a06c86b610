cc = meson.get_compiler('c')
public_includes = include_directories('../include')
kernel_includes = [include_directories('.'), public_includes]

# Contraction would make results depend on the instruction set. The cells ask for FMA by name.
kernel_args = ['-D_GNU_SOURCE', '-ffp-contract=off', '-fno-math-errno', '-fno-trapping-math']
# An instruction set's header that lacks a function or a setting must not compile.
kernel_args += ['-Werror=implicit-function-declaration', '-Werror=undef']
kernel_args += cc.get_supported_arguments('-fno-semantic-interposition')
kernel_deps = [
  dependency('threads'),
  dependency('openmp', required: get_option('openmp')),
  cc.find_library('m', required: false),
]

# Each instruction set's header in simd/isa, and the flags that let the compiler use it.
# Each header in simd/dot has one of those instruction sets, and any further flags.
if host_machine.cpu_family() == 'x86_64'
  avx2 = ['-mavx2', '-mfma', '-mf16c']
  avx512 = ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl']
  # GCC's scheduler would gather a tile's prefetches into bursts, which costs a seventh of its speed.
  avx512 += cc.get_supported_arguments('-fno-schedule-insns2')
  vnni = ['-mavx512vnni']
  if get_option('simde')
    cc.has_header('simde/x86/avx512.h', required: true)
    avx512 = ['-Wno-psabi']
    vnni = []
    kernel_args += '-DTC_SIMDE'
  endif
  isas = {'sse2': [], 'avx2': avx2, 'avx512': avx2 + avx512}
  dots = {'sse2': ['sse2', []], 'avx2': ['avx2', []], 'avx512_vnni': ['avx512', vnni]}
  if cc.has_argument('-mavxvnni')
    dots += {'avx_vnni': ['avx2', ['-mavxvnni']]}
    kernel_args += '-DTC_HAVE_AVX_VNNI'
  endif
  # A processor without PREFETCHW takes it for a no-op.
  kernel_args += ['-DTC_HAVE_AVX', '-mprfchw']
elif host_machine.cpu_family() == 'aarch64'
  isas = {'neon': []}
  dots = {'neon': ['neon', []]}
else
  isas = {'portable': []}
  dots = {'portable': ['portable', []]}
endif

loops = []
foreach isa, flags : isas
  loops += static_library(
    'loops_' + isa,
    isa == 'avx512' ? [] : ['simd/copy.c', 'simd/reduce.c'],  # See TC_COPY_ISA.
    'simd/elementwise.c',
    'simd/float16.c',
    'simd/float32.c',
    'simd/float64.c',
    'simd/table.c',
    'simd/transpose.c',
    c_args: kernel_args + flags + ['-DTC_ISA_HEADER="isa/@0@.h"'.format(isa)],
    include_directories: kernel_includes,
    pic: true,
  )
endforeach
foreach dot, needs : dots
  headers = [
    '-DTC_ISA_HEADER="isa/@0@.h"'.format(needs[0]),
    '-DTC_DOT_HEADER="dot/@0@.h"'.format(dot),
  ]
  foreach bits : ['8', '16']
    loops += static_library(
      'int@0@_@1@'.format(bits, dot),
      'simd/integers.c',
      c_args: kernel_args + isas[needs[0]] + needs[1] + headers + ['-DWEIGHT_BITS=' + bits],
      include_directories: kernel_includes,
      pic: true,
    )
  endforeach
endforeach

subdir('drivers')

# The extension modules share one copy, since it holds the pool and each thread's team.
libtowercore = build_target(
  'towercore',
  array_drivers,
  collective_drivers,
  nn_drivers,
  'simd/select.c',
  'system/affinity.c',
  'system/allocator.c',
  'system/census.c',
  'system/crew.c',
  'system/event.c',
  'system/headroom.c',
  'system/launcher.c',
  'system/meeting.c',
  'system/pool.c',
  'system/region.c',
  'system/slabs.c',
  target_type: library_type,
  c_args: kernel_args,
  dependencies: kernel_deps,
  include_directories: kernel_includes,
  link_whole: loops,
  install: with_python or not meson.is_subproject(),
  install_dir: with_python ? py.get_install_dir() / 'towercore/_kernels' : get_option('libdir'),
)
towercore_dep = declare_dependency(link_with: libtowercore, include_directories: public_includes)

if not with_python
  if not meson.is_subproject()
    install_headers('../include/towercore.h')
    import('pkgconfig').generate(
      libtowercore,
      description: 'Packing, partitioning and reduction of arrays on all cores',
    )
  endif
  subdir_done()
endif

numpy_include = run_command(
  py,
  '-c', 'import numpy; print(numpy.get_include())',
  check: true,
).stdout().strip()

cython_args = [
  '-3',
  '-I', meson.project_source_root() / 'src',
  '-X', 'boundscheck=@0@'.format(get_option('bounds_checks') ? 'True' : 'False'),
  '-X', 'wraparound=False,cdivision=True,initializedcheck=False,auto_pickle=False',
  '-X', 'freethreading_compatible=True',
]

foreach name : ['exchange', 'arrays', 'program', 'runtime']
  py.extension_module(
    name,
    name + '.pyx',
    c_args: [
      '-isystem', numpy_include,
      '-DNPY_NO_DEPRECATED_API=NPY_2_0_API_VERSION',
      '-DNPY_TARGET_VERSION=NPY_2_0_API_VERSION',
    ],
    cython_args: cython_args,
    include_directories: kernel_includes,
    link_with: libtowercore,
    override_options: ['optimization=2'],
    install: true,
    install_rpath: host_machine.system() == 'darwin' ? '@loader_path' : '$ORIGIN',
    subdir: 'towercore/_kernels',
  )
  py.install_sources(name + '.pyi', subdir: 'towercore/_kernels')
endforeach

py.install_sources('__init__.py', subdir: 'towercore/_kernels')
