"""What Linux says of a process's memory: its size, its page faults and its mappings."""

import sys
import textwrap

import pytest
from support.machines import run_python, write_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRELUDE = """
import resource
from towercore._kernels import arrays
from towercore._kernels.runtime import Placement

MIB = 1 << 20
tc.set_num_threads(1)

def mib(field, file="status"):
    with open(f"/proc/self/{file}") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

def faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

def result(size_mib, value=1):
    array = tc.empty(int(size_mib * MIB), np.uint8)
    array[::4096] = value
    return array

def fill_pool(count, size_mib):
    [result(size_mib) for _ in range(count)]

def on_a_node():
    # A machine with one node binds no memory in a scope, so this stands in for one.
    return Placement((), tc.list_devices()[0].node or 0, False, 0).bind()
"""


def run(code):
    # Under AddressSanitizer, freed heap memory would otherwise be held back.
    options = "detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=0"
    run_python(PRELUDE + textwrap.dedent(code), ASAN_OPTIONS=options)


def test_release_memory_frees_what_it_says_and_spares_live_arrays():
    run("""
        fill_pool(1, 32)
        alive = result(4, 7)
        before = mib("VmRSS")
        assert tc.release_memory() == 28 * MIB
        assert 26 < before - mib("VmRSS") < 30
        assert (alive[::4096] == 7).all()
    """)


def test_results_that_grow_leave_no_trail():
    run("""
        before = mib("VmRSS")
        for size in range(1, 33):
            result(size)
        assert mib("VmRSS") - before < 2 * 32 + 4
    """)


def test_the_pool_is_bounded():
    run("""
        arrays.limit_pool(16 * MIB, 16 * MIB, 10)
        before = mib("VmRSS")
        fill_pool(10, 4)
        assert 12 < mib("VmRSS") - before < 20
    """)


@pytest.mark.parametrize("work", ["True", "result(0.001).size", "result(1).size"])
def test_idle_pages_go_whether_or_not_smaller_work_goes_on(work):
    run(f"""
        arrays.limit_pool(256 * MIB, 256 * MIB, 0.2)
        before = mib("VmRSS")
        for _ in range(2):
            fill_pool(1, 64)
            assert mib("VmRSS") - before > 60
            wait_for(lambda: {work} and mib("VmRSS") - before < 8)
    """)


def test_the_pools_thread_has_all_cpus_and_ends_when_the_pool_is_empty():
    run("""
        before, allowed = set(os.listdir("/proc/self/task")), os.sched_getaffinity(0)
        with tc.device("/cpu:0"):
            fill_pool(1, 32)
            wait_for(lambda: len(set(os.listdir("/proc/self/task")) - before) == 1)
            (sweeper,) = set(os.listdir("/proc/self/task")) - before
            wait_for(lambda: os.sched_getaffinity(int(sweeper)) == allowed)
        tc.release_memory()
        wait_for(lambda: sweeper not in os.listdir("/proc/self/task"))
    """)


@pytest.mark.parametrize("scale", ["1", "rng.uniform(0.1, 1)"])
@pytest.mark.parametrize("firm_mib", [0, 256])
def test_a_steady_loop_pays_no_page_faults(scale, firm_mib):
    run(f"""
        arrays.limit_pool(256 * MIB, {firm_mib} * MIB, 1000)
        rng = np.random.default_rng(0)

        def steps(count):
            for _ in range(count):
                scale = {scale}
                records = [result(size * scale) for size in (1.5, 9, 3, 1.5)]
                del records[1]
                records.append(result(5 * scale))
                carried = result(1)

        def faults_in(count):
            before = faults()
            steps(count)
            return faults() - before

        steps(300)
        # The kernel may take idle pages at any time, so one quiet stretch is enough.
        assert any(faults_in(100) < 10 for _ in range(10))
    """)


@pytest.mark.parametrize(("limit", "field"), [("AS", "VmSize"), ("DATA", "VmData")])
def test_under_an_rlimit_the_pool_keeps_nothing(limit, field):
    run(f"""
        fill_pool(1, 8)
        used = mib("{field}")
        resource.setrlimit(resource.RLIMIT_{limit}, (int((used + 104) * MIB), -1))
        for make in np.empty, np.zeros, tc.empty, lambda size, dtype: bytes(size):
            fill_pool(4, 8)
            assert len(make(90 * MIB, np.uint8)) and tc.release_memory() == 0
    """)


def test_under_a_cgroups_limit_the_kernel_may_reclaim_the_pool(tmp_path):
    files = {
        "proc/self/cgroup": "0::/",
        "proc/self/mountinfo": "1 1 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
        "sys/fs/cgroup/memory.max": 512 << 20,
    }
    run(f"""
        tc.devices._memory._limit_pool({write_files(tmp_path, files)!r})
        before = mib("VmRSS")
        fill_pool(20, 4)
        assert 60 < mib("VmRSS") - before < 68
        assert 52 < mib("LazyFree", "smaps_rollup") <= 56
    """)


@pytest.mark.parametrize("make", ["np.empty(4096, np.uint8)", "tc.empty(100, np.uint8)"])
def test_small_arrays_on_a_node_share_mappings_and_give_them_back(make):
    run(f"""
        def mappings():
            with open("/proc/self/maps") as lines:
                return len(list(lines))

        binding = on_a_node()
        before = mappings()
        arrays = [{make} for _ in range(20_000)]
        addresses = [array.ctypes.data for array in arrays]
        del arrays[::2]
        assert mappings() - before < 200
        del arrays
        tc.release_memory()
        with open("/proc/self/maps") as lines:
            spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
        assert not any(low <= at < high for at in addresses[::50] for low, high in spans)
    """)


def test_threads_and_forked_children_never_get_the_same_memory():
    run("""
        import random, signal, warnings

        def churn(seed, count):
            rng, held, binding = random.Random(seed), {}, on_a_node()
            for _ in range(count):
                mark = rng.randrange(40)
                assert (held.pop(mark, np.array(seed + mark)) == seed + mark).all()
                make = rng.choice([np.empty, tc.empty])
                held[mark] = make(int(2 ** rng.uniform(0, 20)), np.uint8)
                held[mark][:] = seed + mark
                if rng.random() < 0.02:
                    tc.release_memory()
            binding.restore()
            done.append(seed)

        warnings.simplefilter("ignore", DeprecationWarning)
        done = []
        threads = [threading.Thread(target=churn, args=(seed, 3000)) for seed in (0, 50, 100)]
        for thread in threads:
            thread.start()
        for _ in range(10):
            if not (child := os.fork()):
                signal.alarm(30)
                churn(150, 50)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        for thread in threads:
            thread.join()
        assert len(done) == 3
    """)


@pytest.mark.slow
def test_memory_stays_flat_over_training_with_changing_batches_idle_parameters_and_failed_steps():
    run("""
        rng = np.random.default_rng(0)

        def step(shard, fails, resting):
            (logits, _), pullback = model.vjp(shard[:-1])
            _, d_logits, count = tc.nn.softmax_cross_entropy(logits, shard[1:])
            grads = pullback(d_logits)[1]
            if fails and tc.current_tower_context().tower_id:
                raise KeyError("failed step")
            # Each parameter has its last gradient at another step, and is idle from then on.
            optimizer.apply({path: grads[path] for path in sorted(grads)[resting:]}, weight=count)

        def train(count):
            failures = 0
            for index in range(count):
                batch = rng.integers(200, size=(rng.integers(2, 24), rng.integers(2, 48)))
                shards = strategy.distribute(batch, axis=1)
                try:
                    strategy.for_each_tower(step, shards, index % 20 == 7, index // 300)
                except KeyError:
                    failures += 1
            assert failures == count // 20
            return mib("VmRSS")

        with tc.MirroredStrategy(2, seed=0) as strategy:
            rnn = tc.nn.RNN("rnn", tc.nn.LSTMCell("lstm", 32))
            layers = [tc.nn.Embedding("embedding", 200, 16), rnn, tc.nn.Linear("logits", 200)]
            model = tc.nn.Sequential("model", layers).build(np.zeros((2, 2), int))
            optimizer = tc.nn.Adam(model)
            settled = train(500)
            assert train(1500) - settled < 8
    """)
