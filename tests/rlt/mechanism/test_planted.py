"""The experiments on toys whose mechanism is known."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from rlt import Checkpoint
from rlt.engine.looped import Channel
from rlt.mechanism.accuracy import evaluate
from rlt.mechanism.intervention import intervene
from rlt.mechanism.programs.probing import probe
from rlt.mechanism.programs.tracing import trace
from rlt.models.recurrent import Recurrent
from rlt.options import Arm, EvaluateSettings, InterveneSettings, ProbeSettings, TraceSettings
from rlt.runs.results import select
from rlt.tasks import Register

# MOVES[token] takes a one-hot register to the next one; the start token keeps it.
MOVES = torch.stack([*(torch.eye(5).roll(k, 1) for k in (1, 2, 3, 4)), torch.eye(5)[[0, 4, 3, 2, 1]], torch.eye(5)])


class State(NamedTuple):
    output_state: torch.Tensor
    decoder_kv: torch.Tensor
    encoder_memory: torch.Tensor
    encoder_kv: torch.Tensor
    hidden: object = None


class Planted(Recurrent):
    """Keeps the register in one channel. The others hold only the last token."""

    def __init__(self, channel, moves=MOVES):
        super().__init__()
        self.channel, self.moves = channel, moves

    def initial_state(self, batch):
        return State(*[torch.eye(5)[0].expand(batch, 5)] * 4)

    def step(self, state, tokens):
        register, logits = getattr(state, self.channel), []
        for token in tokens.T:
            register = (register[:, None] @ self.moves[token])[:, 0]
            logits.append(5 * register)
        decoy = F.one_hot(tokens[:, -1] % 5, 5).float()
        return torch.stack(logits, 1), State(*[decoy] * 4)._replace(**{self.channel: register})


def settings(kind, tmp_path, **options):
    return kind(out=str(tmp_path / kind.__name__), logger="none", **options)


@pytest.mark.parametrize(
    ("channel", "arm"),
    [(name, name) for name in ("output_state", "decoder_kv", "encoder_memory")] + [("encoder_kv", "all_encoder")],
)
def test_the_planted_channel_is_named(channel, arm, tmp_path):
    subject = Checkpoint(Planted(channel), Register())
    results = intervene(settings(InterveneSettings, tmp_path, lengths=[6], pairs=64, sweep_pairs=16), subject)
    assert results.summary["carrier"] == arm
    assert f"{arm} carries the register" in results.finding
    for name in State._fields[:4]:
        rates = {row["rate"] for row in select(results.tables["positions"], arm=name, outcome="donor")}
        assert rates == {float(name == channel)}
        for source in ("same_register", "mean", "noise"):
            (kept,) = select(results.tables["controls"], arm=f"{name}: {source}", outcome="recipient", subset="all")
            assert kept["rate"] < 0.5 if name == channel and source != "same_register" else kept["rate"] == 1


def test_probes_and_subspaces_find_the_planted_channel(tmp_path):
    options = settings(ProbeSettings, tmp_path, length=10, fit_programs=256, programs=128, ranks=[1, 4, 5])
    summary = probe(options, Checkpoint(Planted("output_state"), Register())).summary
    assert summary["probe/output_state"] == 1
    assert summary["probe/decoder_kv"] < 0.4
    assert summary["smallest_rank"] == 4  # five one-hot values span four dimensions


@pytest.mark.parametrize(("channel", "follows"), [("decoder_kv", True), ("output_state", False)])
def test_a_trace_follows_only_the_planted_channel(channel, follows, tmp_path):
    options = settings(TraceSettings, tmp_path, program="+3 neg +1 +4", step=2, value="0", channel=channel)
    rows = trace(options, Checkpoint(Planted("decoder_kv"), Register())).tables["trace"]
    assert [row["decoded"] for row in rows] == [row["exact"] for row in rows] == ["3", "2", "3", "2"]
    assert [row["exact_after"] for row in rows] == [None, "0", "1", "0"]
    assert [row["decoded_after"] for row in rows[2:]] == (["1", "0"] if follows else ["3", "2"])


def test_jacobians_of_a_linear_recurrence_are_its_products(mean_jacobians):
    programs = Register().draw(6, 4, 0, "test")
    fitted = mean_jacobians(Checkpoint(Planted("output_state"), Register()), programs)
    for step in range(1, 5):
        products = [torch.linalg.multi_dot([torch.eye(5), torch.eye(5), *MOVES[row[step:]]]) for row in programs]
        torch.testing.assert_close(fitted[step - 1], torch.stack(products).mean(0).T)


def automaton_of(model, tmp_path):
    options = {"length": 6, "fit_programs": 256, "programs": 64, "channels": ["output_state"], "ranks": [], "gate": 0}
    return probe(settings(ProbeSettings, tmp_path, **options), Checkpoint(model, Register()))


def test_one_wrong_transition_is_found(tmp_path):
    moves = MOVES.clone()
    moves[1, 4] = torch.eye(5)[3]
    results = automaton_of(Planted("output_state", moves), tmp_path)
    for row in results.tables["automaton"]:
        assert int(row["extracted"]) == moves[Register.symbols.index(row["symbol"]), int(row["state"])].argmax()
        assert row["count"] == row["total"] > 5
    assert "24 of its 25 transitions are the task's (from 4, +2 gives 3 and not 1)" in results.finding
    assert results.summary["confirmed_transitions"] == 25
    points = {(row["register"], *row["coordinates"]) for row in select(results.trials, kind="point")}
    assert len({point[1:] for point in points}) == 5 < len(points)  # five states, and some programs in the wrong one


def test_a_true_table_is_not_confirmed_in_a_channel_that_does_not_hold_the_state(tmp_path):
    results = automaton_of(Planted("decoder_kv"), tmp_path)
    assert (results.summary["true_transitions"], results.summary["confirmed_transitions"]) == (25, 0)
    assert {row["count"] for row in results.tables["automaton"]} == {0}


def test_a_field_that_grows_is_appended_unless_the_model_says_otherwise():
    class Logging(Planted):
        def step(self, state, tokens):
            logits, following = super().step(state, tokens)
            return logits, following._replace(encoder_kv=torch.cat([state.encoder_kv, tokens], 1))

        def declared_channels(self):
            return {"decoder_kv": Channel("appended")}

    model = Checkpoint(Logging("output_state"), Register()).looped()
    assert model.with_role("appended") == ["decoder_kv", "encoder_kv"]
    assert model.with_role("carried") == ["output_state", "encoder_memory"]


def test_an_arm_of_ones_own(tmp_path):
    arm = Arm(channels=("decoder_kv", "encoder_kv"))
    options = settings(
        InterveneSettings, tmp_path, lengths=[6], pairs=32, arms=[], extra_arms={"caches": arm}, sweep=False
    )
    results = intervene(options, Checkpoint(Planted("encoder_kv"), Register()))
    assert results.summary["carrier"] == "caches"
    assert {row["arm"] for row in results.tables["interventions"]} == {
        "identity",
        "caches",
        "all_channels",
        "donor_replay",
    }


def test_state_outside_the_channels_fails_the_run(tmp_path):
    class Hiding(Planted):
        def step(self, state, tokens):
            if state.hidden is not None:
                state = state._replace(output_state=torch.tensor(state.hidden))
            logits, state = super().step(state, tokens)
            return logits, state._replace(hidden=state.output_state.numpy())

    with pytest.raises(ValueError, match="all_channels gives the mixed program's logits"):
        intervene(settings(InterveneSettings, tmp_path, pairs=8), Checkpoint(Hiding("output_state"), Register()))
    assert not list(tmp_path.glob("*/results.json"))


def test_a_step_that_is_not_the_whole_pass_fails_the_run(tmp_path):
    class Drifting(Planted):
        def step(self, state, tokens):
            logits, state = super().step(state, tokens)
            return logits + 1e-4 * tokens.shape[1], state

    with pytest.raises(ValueError, match="identity gives the recipient's logits"):
        intervene(settings(InterveneSettings, tmp_path, pairs=8), Checkpoint(Drifting("output_state"), Register()))


def test_an_edited_model_or_task_never_gets_the_old_results(tmp_path, monkeypatch):
    class Backwards(Register):
        def step(self, value, symbol):
            return (value - symbol) % 5

    monkeypatch.chdir(tmp_path)
    options = EvaluateSettings(lengths=[4], programs=16, logger="none")
    subjects = [
        ("output_state", Register),
        ("output_state", Register),
        ("decoder_kv", Register),
        ("decoder_kv", Backwards),
    ]
    folders = [evaluate(options, Checkpoint(Planted(channel), task())).folder for channel, task in subjects]
    assert [folders.index(folder) for folder in folders] == [0, 0, 2, 3]
