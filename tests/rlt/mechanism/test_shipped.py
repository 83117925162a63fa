"""The experiments on real models."""

import json

import numpy as np
import pytest
import torch

import rlt
from rlt.checkpoint import build
from rlt.engine.pairs import HELD_OUT, SPLITS, check_splits
from rlt.engine.rollouts import run_arm
from rlt.mechanism.programs import automaton
from rlt.mechanism.programs.interchange import choose_arms, interchange
from rlt.mechanism.programs.pairs import draw_pairs, minimal_pairs, same_register_donors, split_programs, task_pairs
from rlt.mechanism.programs.subject import midpoint, rollout_of
from rlt.mechanism.swaps import channel_writes
from rlt.models import layers
from rlt.options import Arm
from rlt.runs.results import select
from rlt.tasks import make_task

TASKS = ["register", "lookup", "parity", "s5_swaps", "s5", "mod5", "recall", "brackets"]
QUICK_PROBE = ("fit_programs=128", "programs=64", "lens_programs=4", "length=8", "subspace_steps=10")


def state_after(subject, programs, read):
    return subject.model.step(subject.model.initial_state(len(programs)), subject.tokens(programs[:, :read]))[1]


def test_the_output_carries_the_register(swaps):
    rows = select(swaps.tables["interventions"], length=16, step=8, subset="jointly_correct", outcome="donor")
    rates = {row["arm"]: row["rate"] for row in rows}
    assert list(rates) == [
        *("identity", "output_state", "decoder_kv", "output_state_and_kv"),
        *("encoder_memory", "all_encoder", "all_channels", "donor_replay"),
    ]
    assert rates["output_state"] >= 0.99
    assert max(rates["decoder_kv"], rates["encoder_memory"], rates["all_encoder"]) <= 0.01
    assert [(row["length"], row["total"]) for row in swaps.tables["baseline"]] == [(8, 512), (16, 512), (32, 512)]


def test_tables_are_counts_of_the_trials_file(swaps):
    trials = [json.loads(line) for line in (swaps.folder / "trials.jsonl").read_text().splitlines()]
    for row in json.loads((swaps.folder / "results.json").read_text())["tables"]["interventions"][::7]:
        members = [
            trial["outcome"]
            for trial in trials
            if (trial["kind"], trial.get("length"), trial.get("arm")) == ("swap", row["length"], row["arm"])
            and (row["subset"] == "all" or trial["jointly_correct"])
        ]
        assert (members.count(row["outcome"]), len(members)) == (row["count"], row["total"])


@pytest.mark.parametrize("name", TASKS)
def test_donors_differ_at_the_site_and_in_the_answer(name):
    task = make_task(name)
    length, step = (32, 16) if name == "brackets" else (9, 4)  # a short prefix of brackets holds hardly a digit
    pairs = draw_pairs(task, 70, length, step, 0)
    own, mixed = task.solve(pairs.recipient), task.solve(pairs.donor)
    assert (pairs.recipient[:, pairs.read :] == pairs.donor[:, pairs.read :]).all()
    assert all(task.parse(task.text(donor)) for donor in pairs.donor)
    assert (own != mixed)[:, [pairs.read - 1, -1]].all()
    assert all(len(set(answers)) == len(answers) for answers in zip(*pairs.expected().values(), strict=True))
    assert (draw_pairs(task, 5, length, step, 0).donor == pairs.donor[:5]).all()
    same = same_register_donors(pairs, 0)
    assert (task.solve(same) == own)[:, [pairs.read - 1, -1]].all()
    assert (same != pairs.recipient).any(axis=1).mean() > 0.7


def test_splits_share_no_program_even_when_there_are_few():
    splits = [set(map(tuple, split_programs(make_task("parity"), 200, 6, 0, split))) for split in SPLITS]
    assert sum(map(len, splits)) == len(set.union(*splits))


@torch.no_grad()
def test_all_encoder_recomputes_later_encodings():
    subject = rlt.Checkpoint(rlt.RLT(), make_task("register"))
    model, pairs = subject.looped(), draw_pairs(subject.task, 4, 8, 4, 0)
    recipient, donor = (rollout_of(model, one) for one in (pairs.recipient, pairs.donor))
    mixed = state_after(subject, pairs.donor, 8).encoder_memory
    for arm, recomputed in (("all_encoder", True), ("encoder_memory", False)):
        changed = run_arm(recipient, channel_writes(choose_arms(model, None, {})[arm], 5), donor=donor)
        assert torch.allclose(changed.state().encoder_memory, mixed, atol=1e-5) == recomputed


@torch.no_grad()
def test_trials_do_not_depend_on_the_batch(monkeypatch):
    model = rlt.load("register").looped()
    arms = {source: Arm(channels=("output_state",), source=source) for source in ("noise", "mean", "same_register")}
    pairs = draw_pairs(model.task, 40, 8, 4, 0)
    whole = interchange(model, pairs, arms, 0)
    monkeypatch.setattr(model, "batch_size", lambda length: 7)
    assert sorted(interchange(model, pairs, arms, 0), key=str) == sorted(whole, key=str)


@pytest.mark.parametrize(("name", "length"), [("lookup", 6), ("mod5", 7), ("parity", 6)])
def test_pairs_for_the_suite(name, length):
    task = make_task(name)
    for draw, read in ((task_pairs, task.preamble + length // 2), (minimal_pairs, task.preamble + length)):
        pairs = draw(task, 20, 0, length)
        check_splits(pairs)
        sizes = [sum(pair.split == split for pair in pairs) for split in SPLITS]
        assert all(0 < size <= most for size, most in zip(sizes, (HELD_OUT, HELD_OUT, 20), strict=True))
        assert len({pair.key for pair in pairs}) == len(pairs)
        for pair in pairs:
            values = task.solve(np.array([task.parse(text) for text in pair.prompts.values()]))
            assert [task.answers[value] for value in values[:, -1]] == list(pair.answers.values())
            assert [task.answers[value] for value in values[:, read - 1]] == list(pair.labels.values())


@torch.no_grad()
def test_narrowed_arms_give_the_answers_of_an_edit_by_hand(tmp_path):
    arms = (
        "v:{channels:[encoder_memory],parts:[values],heads:[3]},late:{channels:[encoder_memory],positions:[6]},"
        "shut:{channels:[gate],source:zero}"
    )
    options = ("lengths=[4]", "pairs=32", "sweep_pairs=4", "arms=[]", "logger=none", f"out={tmp_path}")
    results = rlt.run("intervene", "checkpoint=lookup", f"+extra_arms={{{arms}}}", *options)
    subject = rlt.load("lookup")
    pairs = draw_pairs(subject.task, 32, 4, 2, 0).distinct()
    recipient, donor = (state_after(subject, one, pairs.read) for one in (pairs.recipient, pairs.donor))
    recipient.encoder_memory[..., -16:] = donor.encoder_memory[..., -16:]
    expected = subject.model.step(recipient, torch.tensor(pairs.recipient[:, pairs.read :]))[0][:, -1].argmax(1)
    assert [int(row["answer"]) for row in select(results.trials, kind="swap", arm="v")] == expected.tolist()
    assert (expected.numpy() != subject.answer(pairs.recipient)).any()
    assert "v (encoder_memory, only heads 3; parts values) gives" in results.finding
    assert "The arm shut, whose source is zero, keeps" in results.finding
    assert {"v: same_register", "v: mean", "v: noise"} <= {row["arm"] for row in results.tables["controls"]}
    assert {row["step"] for row in select(results.tables["positions"], arm="late")} == {2, 3}


def test_a_narrowed_carrier_is_not_called_the_whole_channel(tmp_path):
    arm = "+extra_arms.last={channels:[decoder_residual],layers:[1]}"
    options = ("lengths=[8]", "pairs=32", "sweep=false", "controls=false", "logger=none", f"out={tmp_path}")
    finding = rlt.run("intervene", arm, "arms=[decoder_kv]", *options).finding
    assert "last (decoder_residual, only layers 1) carries the register" in finding


@torch.no_grad()
def test_patch_names_the_heads_that_a_hook_by_hand_confirms(tmp_path, monkeypatch):
    results = rlt.run("patch", "checkpoint=lookup", "length=2", "pairs=32", "logger=none", f"out={tmp_path}")
    found, subject, attend = results.summary["heads"]["lookup"], rlt.load("lookup"), layers.attend
    assert found["site"] == "cross_attention.0"
    pairs, outputs = results.tables["pairs"], []

    def patched(queries, history, heads, window):
        mixed = attend(queries, history, heads, window)
        if window is None:  # only cross-attention has none in this model; its calls alternate between the layers
            outputs.append(mixed)
            if len(outputs) % 2:
                recipients, donors = mixed.unflatten(-1, (heads, -1)).chunk(2)
                recipients[:, :, found["heads"]] = donors[:, :, found["heads"]]
        return mixed

    monkeypatch.setattr(layers, "attend", patched)
    with rlt.plain():
        answers = subject.predict([row[side] for side in ("recipient", "donor") for row in pairs])
    (chosen,) = select(results.tables["chosen_heads"], purpose="chosen", subset="all")
    assert sum(answer == row["donor_answer"] for answer, row in zip(answers, pairs, strict=False)) == chosen["count"]
    assert chosen["low"] > 0.5


@pytest.mark.parametrize(
    ("name", "length", "reason", "is_drawn"),
    [
        ("lookup", 4, "an answer of lookup is not its whole state", True),
        ("mod5", 7, "an answer of mod5 is not its whole state", True),
        ("s5", 4, "s5 has 120 states", False),
        ("parity", 2, "no test program has a prefix", False),
    ],
)
@torch.no_grad()
def test_why_there_is_no_automaton(name, length, reason, is_drawn):
    model = rlt.load(name).looped()
    fit, test = (model.task.draw(32, length, 0, stream) for stream in ("calibration", "test"))
    sections, summary, sentence = automaton.sections([trial.row() for trial in automaton.measure(model, fit, test)])
    assert reason in sentence
    assert (len(sections), summary) == (is_drawn, {})


def test_jacobians_match_finite_differences(mean_jacobians):
    subject = rlt.Checkpoint(rlt.RLT(), make_task("register"))
    programs, direction = subject.task.draw(3, 5, 0, "test"), torch.randn(64).double()
    fitted = mean_jacobians(subject, programs)[1].double()
    model, state = subject.model.double(), state_after(subject, programs, 2)
    ends = [
        model.step(state._replace(output_state=state.output_state + size * direction), torch.tensor(programs[:, 2:]))[1]
        for size in (1e-5, -1e-5)
    ]
    slope = (ends[0].output_state - ends[1].output_state).mean(0) / 2e-5
    assert (fitted @ direction - slope).norm() < 1e-4 * slope.norm()


def test_the_output_probe(tmp_path):
    options = ("channels=[output_state]", "ranks=[]", "lens_programs=0", "logger=none", f"out={tmp_path}")
    summary = rlt.run("probe", *options).summary
    assert summary["probe/output_state"] >= 0.99
    assert summary["shuffled/output_state"] < 0.6


def test_the_gru_goes_through_the_same_commands(tmp_path):
    def run(name, *options):
        return rlt.run(name, "checkpoint=register_gru", "logger=none", f"out={tmp_path / name}", *options)

    assert run("intervene", "lengths=[8]", "pairs=32", "sweep=false").summary["carrier"] == "output_state"
    assert run("probe", *QUICK_PROBE, "ranks=[4]").summary["direct/output_state"] >= 0.98
    assert run("trace", "program='+3 NEG, +1 +4'", "value=0").summary["answer_after"] == "0"
    for name, option in (
        ("intervene", "arms=[decoder_kv]"),
        ("probe", "channels=[decoder_kv]"),
        ("trace", "channel=decoder_kv"),
    ):
        with pytest.raises(ValueError, match=r"no channel 'decoder_kv'; it has output_state$"):
            run(name, option)


def test_lookup_crosses_register_and_table(tmp_path):
    options = ("lengths=[16]", "pairs=64", "sweep=false", "controls=false", "logger=none", f"out={tmp_path}")
    results = rlt.run("intervene", "checkpoint=lookup", *options)
    shown = {row["arm"]: row["outcome"] for row in results.headline}
    assert (shown["output_state"], shown["encoder_memory"]) == ("donor_register", "donor_table")
    tables = results.tables
    rows = select(tables["crossed"], arm="output_state", subset="all")
    (hybrid,) = select(tables["interventions"], arm="output_state", subset="all", outcome="hybrid")
    assert sum(row["count"] for row in rows if row["outcome"].startswith("donor_")) == hybrid["count"] > 32


@pytest.mark.parametrize(
    ("name", "options"),
    [("intervene", ("pairs=32", "sweep=false")), ("probe", (*QUICK_PROBE, "ranks=[2]")), ("trace", ())],
)
def test_no_conclusion_about_a_model_that_fails_the_gate(name, options, untrained, tmp_path):
    results = rlt.run(name, f"checkpoint={untrained.folder}", "logger=none", f"out={tmp_path}", *options)
    assert "falls short of the required accuracy" in results.finding
    assert not results.summary["passed_gate"]
    assert results.summary.get("carrier") is results.summary.get("smallest_rank") is None


@pytest.mark.parametrize(
    ("name", "option", "message"),
    [
        ("trace", "program='+3 <script> +1'", "token 2, '<script>'"),
        ("trace", "value=7", "not an answer"),
        ("trace", "step=16", "leaves no token"),
        ("intervene", "step=8", "step 8 does not exist at length 8"),
        ("intervene", "+extra_arms.v={channels:[encoder_memory],heads:[4]}", "arm v has no site.*has 4 heads"),
        ("intervene", "+extra_arms.v={channels:[encoder_memory],positions:[5]}", "length 8.*has 5 positions"),
        ("intervene", "+extra_arms.v={channels:[output_state],parts:[keys]}", "cannot be narrowed by parts"),
        ("intervene", "+extra_arms.v={channels:[decoder_mlp],layers:[2]}", r"in the layers \[0, 1\] only"),
        ("intervene", "+extra_arms.v={channels:[gate],positions:[0]}", "cannot be narrowed by positions"),
        ("intervene", "+extra_arms.v={channels:[gates]}", "no channel 'gates'"),
        ("intervene", "pairs=10000000", "100000"),
        ("evaluate", "lengths=[100000]", "16384"),
        ("evaluate", "device=cuda:63", "CUDA devices"),
        ("probe", "ranks=[65]", "may not exceed 64"),
    ],
)
def test_bad_input_is_refused_before_any_work(name, option, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        rlt.run(name, option, f"out={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_keeping_few_entries_changes_only_longer_programs(untrained, tmp_path):
    def answers(name, *options):
        common = (f"checkpoint={untrained.folder}", "lengths=[2,24]", "programs=256", "logger=none")
        trials = rlt.run("evaluate", *common, f"out={tmp_path / name}", *options).trials
        return np.array([row["answer"] for row in select(trials, kind="program")]).reshape(2, -1)

    same = answers("whole") == answers("cut", "+keep={encoder_kv:2,encoder_memory:2}")
    assert same.all(axis=1).tolist() == [True, False]


@pytest.mark.parametrize(("task", "interval", "step"), [("register", 1, 8), ("register", 4, 7), ("lookup", 3, 7)])
@torch.no_grad()
def test_the_default_site_is_where_the_output_has_read_every_token(task, interval, step):
    task = make_task(task)
    subject = rlt.Checkpoint(build(rlt.Architecture(feedback_interval=interval), task), task)
    programs, read = task.draw(1, 16, 0, "test").repeat(2, axis=0), task.preamble + midpoint(subject.looped(), 16)
    programs[:, read - 1] = 0, 1
    assert read == task.preamble + step
    assert not torch.equal(*state_after(subject, programs, read).output_state)
