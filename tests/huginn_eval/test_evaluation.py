import json
import subprocess
import sys

import pytest
import torch

import huginn_eval
from huginn_eval.depth.looped import LoopedDepth
from rlt.mechanism import swaps
from rlt.mechanism.report import analyse
from rlt.runs.files import read_rows
from rlt.runs.results import select

HEADER = "recipient,recipient_answer,donor,donor_answer,kind\n"
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Without the files of the report, whose figures take most of a small run's time."""
    monkeypatch.setattr("rlt.runs.run.export", lambda results: None)
    monkeypatch.setattr("huginn_eval.prompts.choice.HELD_OUT", 8)
    defaults = {"pairs": 12, "logger": "none", "lens": {"prompts": 2}}
    return lambda out="run", **options: huginn_eval.evaluate(**defaults | options, out=str(tmp_path / out))


def rate(results, table="interventions", **where):
    (row,) = select(results.tables[table], subset="all", **where)
    return row["rate"]


def test_the_small_model_needs_its_loop(run):
    results = run(experiment="depth", pairs=256, draws=2)
    assert rate(results, "depth", recurrences=8) >= 0.99
    assert rate(results, "depth", recurrences=1) < 0.6
    assert rate(results, arm="all_channels", outcome="donor") >= 0.99


def test_every_experiment_runs_and_is_rebuilt_from_its_trials(run):
    results = run(arms={"fresh": {"state": "initial", "injection": "donor"}})
    assert set(results.tables) >= {
        "depth",
        "interventions",
        "attenuation",
        "memory",
        "lens",
        "edits",
        "patch",
    }
    assert results.summary["follows"] == "input" and 0 < results.summary["memory"] < 4
    for step in range(8):
        assert rate(results, arm="identity", step=step, outcome="recipient") == 1
        assert rate(results, arm="all_channels", step=step, outcome="donor") == 1
    assert rate(results, arm="fresh", step=2, outcome="donor") == 1
    assert rate(results, arm="state", step=7, outcome="donor") > 0.5
    assert rate(results, "attenuation", strength=0.0, step=0, outcome="recipient") < 0.6
    assert select(results.tables["patch"], site="coda.0", position="last")[0]["recovery"] == pytest.approx(1)
    tested, chosen_on = (
        {row["pair"] for row in select(results.trials, kind="edit", split=s)} for s in ("test", "validation")
    )
    assert tested and chosen_on and not tested & chosen_on
    rebuilt = analyse(read_rows(results.folder / "trials.jsonl")[:-1])
    assert rebuilt.tables.items() <= results.tables.items() and rebuilt.finding == results.finding


def test_an_interrupted_run_resumes_and_the_batch_size_changes_nothing(run, monkeypatch):
    whole, calls, real = run("whole", experiment="state"), [], swaps._batch

    def failing_once(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(swaps, "_batch", failing_once)
    with pytest.raises(KeyboardInterrupt):
        run(experiment="state", batch_size=4)
    resumed = run(experiment="state", batch_size=4).tables
    assert resumed | {"checks": None} == whole.tables | {"checks": None}  # those hold each batch's rounding
    assert len(calls) == 3 + 1


def test_a_run_fails_if_all_channels_misses_one(run, monkeypatch):
    control = swaps.control
    monkeypatch.setattr(swaps, "control", lambda *arguments: control(*arguments)[1:])
    with pytest.raises(ValueError, match="all_channels reproduces the donor' failed"):
        run(experiment="injection")


def test_a_run_fails_if_the_model_is_not_repeatable(run, monkeypatch):
    monkeypatch.setattr(LoopedDepth, "unembed", lambda self, x: self.model.unembed(x + torch.rand_like(x)))
    with pytest.raises(ValueError, match="identity changes nothing' failed"):
        run(experiment="patch")


def test_a_model_below_the_gate_gets_no_verdict_unless_the_gate_is_lowered(run):
    weak = run(experiment="state", recurrences=2, pairs=64)
    assert "falls short of the required accuracy of 95" in weak.finding and "follows" not in weak.finding
    assert weak.summary["follows"] is weak.summary["memory"] is None and weak.summary["jointly_correct"] > 6
    assert run("lowered", experiment="state", recurrences=2, pairs=64, gate=0.3).summary["memory"] is not None


def test_bfloat16_passes_its_controls(run):
    assert run(experiment="state", dtype="bfloat16").summary["follows"] == "input"


def test_a_decoder_runs_what_applies(run, qwen_folder):
    results = run(model=str(qwen_folder), prompts="register", loop={"repeats": 2, "layers": (2, 3)})
    assert results.summary["experiments"] == ["lens", "patch"]
    assert {row["lens"] for row in results.tables["lens"]} == {"logit", "jacobian"}
    assert "repeat.1.layer.2" in {row["site"] for row in results.tables["patch"]}
    assert {row["arm"] for row in results.tables["interventions"]} == {"identity", "all_channels"}
    assert any("no channel that is reread" in section.text for section in results.sections)


def test_model_and_control_are_patched_on_the_same_pairs(run, qwen_folder):
    results = run(experiment="patch", control=str(qwen_folder))
    ours, theirs = (
        {row["pair"] for row in select(results.trials, kind="patch", model=m)} for m in ("small", "tiny_qwen")
    )
    assert ours == theirs and len(ours) == 12
    assert [axes.get_title() for axes in results.figures["patch"].axes[:2]] == ["small", "tiny_qwen"]


def test_own_pairs_of_unequal_length_are_counted(run, tmp_path):
    (tmp_path / "own.csv").write_text(HEADER + "+1 +1 neg +1,4,+2 +1 neg +1,3\n+1 +2,3,+1 +2 +1,4\n")
    results = run(prompts=str(tmp_path / "own.csv"))
    assert (results.summary["pairs"], results.summary["unequal_length"]) == (2, 1)
    assert {row["total"] for row in results.tables["interventions"]} == {1}  # a state has a vector for each token
    assert {row["arm"] for row in results.tables["interventions_unequal_length"]} == {
        "identity",
        "reset",
        "noise",
        "attenuation",
    }
    assert {row["total"] for row in results.tables["lens"] if row["subset"] == "all"} == {2}
    assert {row["position"] for row in results.tables["patch_unequal_length"]} == {"last"}
    assert select(results.tables["unequal_length"], recipient_tokens=3, donor_tokens=4)
    assert "edits" not in results.tables


def test_pairs_beyond_the_limit_are_counted(run, tmp_path):
    (tmp_path / "own.csv").write_text(HEADER + "+1 neg,4,+2 neg,3\n+3 neg,2,+4 neg,1\n")
    results = run(prompts=str(tmp_path / "own.csv"), pairs=1, experiment="injection", recurrences=1)
    assert results.summary["pairs"] == 1
    assert any("1 more test pairs were not used" in section.text for section in results.sections)


def test_a_model_that_is_never_right_gets_null_rates(run, tmp_path):
    (tmp_path / "own.csv").write_text(HEADER + "+1 +1 neg,neg,+2 +1 neg,+1\n")
    results = run(prompts=str(tmp_path / "own.csv"))
    assert results.summary["memory"] is None and results.summary["handover"] == {"small": None}
    assert {row["rate"] for row in select(results.tables["interventions"], subset="jointly_correct")} == {None}
    json.dumps(results.tables, allow_nan=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "QWEN", "experiment": "injection"}, "no channel that is reread"),
        ({"model": "QWEN", "experiment": "state"}, "no channel that is reread"),
        ({"model": "QWEN", "recurrences": 4}, "loop.repeats"),
        ({"loop": {"repeats": 2}}, "recurrences="),
        ({"control": "QWEN", "experiment": "depth"}, "lens and patch"),
        ({"prompts": "templates"}, "no word 'The'"),
        ({"prompts": "absent.csv"}, "neither a file nor"),
        ({"pairs": "mine.csv"}, "prompts=FILE"),
        ({"chat": True}, "has none"),
        ({"arms": {"state": {}}}, "built in"),
        ({"recurrences": 10_000}, "256"),
    ],
)
def test_impossible_requests_are_refused_before_weights_are_read(run, qwen_folder, monkeypatch, options, message):
    for loader in ("huginn_eval.loading.checkpoint.load", "huginn_eval.families.decoder.load"):
        monkeypatch.setattr(loader, None)
    with pytest.raises(ValueError, match=message):
        run(**{key: str(qwen_folder) if value == "QWEN" else value for key, value in options.items()})


def test_the_entry_points_import_no_torch():
    code = "from huginn_eval import __main__, matched, train; import sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@cuda
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_cuda_runs_every_experiment(run, qwen_folder, dtype):
    results = run(device="cuda", dtype=dtype, control=str(qwen_folder))
    assert results.summary["follows"] == "input" and results.summary["accuracy"] == 1


@cuda
def test_cuda_gives_the_logits_and_tokens_of_the_cpu():
    ids, (cpu, gpu) = (
        torch.tensor([[5, 0, 4, 2]]),
        (huginn_eval.load(device=name) for name in ("cpu", "cuda")),
    )
    torch.testing.assert_close(gpu(ids.cuda()).cpu(), cpu(ids), atol=1e-3, rtol=0)
    assert gpu.generate(ids.cuda(), 2) == cpu.generate(ids, 2)


@pytest.mark.slow
def test_the_command_runs_offline_and_keeps_text_as_text(command, tmp_path):
    (tmp_path / "own.csv").write_text(HEADER + "+1 +1 neg +1,4,+2 +1 neg +1,3,<script>$x$\n")
    finished = command("huginn_eval", "prompts=own.csv", "out=run", env={"HF_HUB_OFFLINE": "1"})
    assert finished.returncode == 0, finished.stderr
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;script&gt;$x$" in page and "<script>" not in page
    assert ",'+1 +1 neg +1," in (tmp_path / "run/tables/pairs.csv").read_text()


@pytest.mark.slow
def test_smollm2_answers_fifty_template_pairs(run, monkeypatch):
    monkeypatch.setattr("rlt.mechanism.patch.measure", lambda *_: [])  # minutes at this size
    results = run(model="HuggingFaceTB/SmolLM2-135M-Instruct", experiment="patch", by_head=False, pairs=112)
    assert results.summary["jointly_correct"] >= 50


def test_the_identity_control_fails_when_the_blocks_are_run_wrongly(run, monkeypatch):
    step = LoopedDepth.step
    monkeypatch.setattr(LoopedDepth, "step", lambda self, loop, ids, k: loop if k == 2 else step(self, loop, ids, k))
    with pytest.raises(ValueError, match="identity changes nothing' failed"):
        run(experiment="patch")


def test_grouped_pairs_get_wider_intervals(run, tmp_path):
    rows = [f"+{a} +{b} neg,{-(a + b) % 5},+{a} +{b} +1,{(a + b + 1) % 5},x" for a in (1, 2) for b in (3, 4)]
    results = []
    for name, groups in (("alone", "abcd"), ("grouped", "aabb")):
        lines = [f"{row},{group}\n" for row, group in zip(rows, groups, strict=True)]
        (tmp_path / name).write_text(HEADER.replace("kind", "kind,group") + "".join(lines))
        results += run(f"{name}-run", experiment="state", prompts=str(tmp_path / name)).tables["jointly_correct"]
    alone, grouped = results
    assert alone["count"] == grouped["count"]
    assert grouped["high"] - grouped["low"] > alone["high"] - alone["low"]


def test_a_lens_is_fitted_in_inference_mode(run):
    with torch.inference_mode():
        inside = run("inside", experiment="lens")
    assert inside.tables["jacobians"] == run(experiment="lens").tables["jacobians"]
