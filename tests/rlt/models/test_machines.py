"""The kernels in whole processes: other CPUs, forks, and caches that are missing, damaged or read-only."""

import os
import platform

import pytest

pytestmark = pytest.mark.slow

PREDICT = "import rlt; print(rlt.load('register').predict(['+3 neg']), rlt.backend._usage[0].in_words())"
LOGIT = "import rlt, torch; print(rlt.load('register').model(torch.tensor([[5, 2, 4]])).max().item())"
PLAIN_LOGIT = f"import rlt\nwith rlt.plain(): {LOGIT}"
CPUS = {
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"},
    "generic": {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
}


def predicts(done, way="fused"):
    assert (done.returncode, done.stdout, done.stderr) == (0, f"['2'] {way}\n", "")


@pytest.mark.parametrize("cpu", CPUS)
def test_the_kernel_tests_pass_for_another_cpu(cpu, command, tmp_path, request):
    if cpu == "avx2" and platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("AVX2 is for x86-64")
    (tmp_path / "check.py").write_text(
        "import sys, pytest\n"
        "from rlt.models.fused import target, vectors\n"
        f"assert vectors.PANEL == 16 and target.CPU == {CPUS[cpu]['NUMBA_CPU_NAME']!r}\n"
        "from llvmlite.binding import parse_assembly\n"
        "doubling = 'define void @f(<16 x float>* %p) { %a = load <16 x float>, <16 x float>* %p '\n"
        "doubling += '%b = fadd <16 x float> %a, %a store <16 x float> %b, <16 x float>* %p ret void }'\n"
        "code = target.machine().emit_assembly(parse_assembly(doubling))\n"
        f"assert 'zmm' not in code and ('ymm' in code) == {cpu == 'avx2'}\n"
        f"sys.exit(pytest.main(['-q', {str(request.path.with_name('test_fused.py'))!r}]))"
    )
    done = command("check", env=CPUS[cpu] | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")})
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def test_the_kernels_need_no_compiler_and_outlive_a_damaged_cache(checkout, tmp_path):
    env = {"PATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    predicts(checkout.python("-c", PREDICT, env=env))
    (code,) = tmp_path.glob("cache/*.bin")
    written = code.stat().st_mtime_ns
    predicts(checkout.python("-c", PREDICT, env=env))
    assert code.stat().st_mtime_ns == written
    code.write_bytes(code.read_bytes()[:2000] + bytes(2000) + code.read_bytes()[4000:])
    predicts(checkout.python("-c", PREDICT, env=env))
    code.write_bytes(code.read_bytes()[:50])
    predicts(checkout.python("-c", PREDICT, env=env))


def test_gradients_are_right_from_a_cache_that_a_prediction_filled(checkout, tmp_path):
    script = """
import torch, rlt
model, tokens = rlt.load("register").model, torch.arange(128 * 9).remainder(5).view(128, 9)
def gradients():
    found = torch.autograd.grad(model(tokens).square().sum(), [*model.parameters()])
    return torch.cat([one.flatten() for one in found])
fused = gradients()
with rlt.plain():
    print(((fused - gradients()).norm() / fused.norm()).item())
"""
    env = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    predicts(checkout.python("-c", PREDICT, env=env))
    assert float(checkout.python("-c", script, env=env).stdout) < 1e-4


def test_a_read_only_install_with_no_home(checkout):
    """Permissions do not bind root, so a file stands wherever a cache folder would be made."""
    checkout.python("-c", "import shutil; shutil.rmtree('rlt/models/fused/__pycache__', ignore_errors=True)")
    (checkout.folder / "rlt/models/fused/__pycache__").touch()
    nowhere = f"{os.devnull}/nowhere"
    predicts(checkout.python("-c", PREDICT, env=dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), nowhere)))


def test_a_fork_and_one_openmp_runtime(checkout):
    script = """
import multiprocessing, sys, torch, rlt, threadpoolctl
torch.set_num_threads(2)
subject, programs = rlt.load("register"), ["+3 neg"] * 600
subject.predict(programs)
def answers(_):
    return set(subject.predict(programs))
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map_async(answers, range(2)).get(60))
print(sum(one["user_api"] == "openmp" for one in threadpoolctl.threadpool_info()))
print([name for name in sys.modules if name.startswith("numba")])
"""
    done = checkout.python("-c", script)
    assert done.stdout == "[{'2'}, {'2'}]\n1\n[]\n", done.stderr


def test_an_edited_primitive_runs_in_plain_torch_and_the_command_says_so_once(checkout):
    checkout.edit("rlt/models/primitives.py", "SiLU of the first half", "An edited docstring")
    predicts(checkout.python("-c", PREDICT))
    unedited = checkout.python("-c", PLAIN_LOGIT).stdout
    checkout.edit("rlt/models/primitives.py", "F.silu(gate)", "F.relu(gate)")
    runs = [
        checkout.python("-m", "rlt.evaluate", "lengths=[16,32]", "logger=none", f"backend={way}")
        for way in ("auto", "plain")
    ]
    assert [done.stderr.count("slower way, because rlt/models/primitives.py was edited") for done in runs] == [1, 0]
    assert runs[0].stdout.split("Files:")[0] == runs[1].stdout.split("Files:")[0]
    assert checkout.python("-c", LOGIT).stdout == checkout.python("-c", PLAIN_LOGIT).stdout != unedited
