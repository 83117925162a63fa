"""Each experiment's maths against an oracle that shares no code with it."""

from dataclasses import replace

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from huginn_eval.depth.looped import LoopedDepth
from huginn_eval.depth.model import draw_state
from huginn_eval.families.decoder import Decoder
from huginn_eval.prompts import programs
from rlt.engine.cases import Case, encode
from rlt.engine.looped import Looped
from rlt.engine.prompters import Tokenized
from rlt.mechanism import depth, edit, jacobians, lens, patch, verdict
from rlt.mechanism.bench import Bench, ranks, state_labels
from rlt.mechanism.settings import LensSettings
from rlt.runs.results import select
from rlt.runs.run import Run

PROMPTER = Tokenized(programs.tokenizer())
CASES = [
    replace(encode(pair, PROMPTER, 0, None), tokens=tuple(map(programs.VOCABULARY.index, pair.answers.values())))
    for pair in programs.register_pairs("test", 4, 8, 0)
]


@pytest.fixture
def bench(tmp_path):
    def build(model, size=3):
        model.prompter, run = PROMPTER, Run(tmp_path / str(size), {"model_weights": "random"})
        return Bench(model, "m", run, size, state_labels(model, [CASES[0].recipient]))

    return build


def initial_states(model, time, seeds):
    sizes = model.architecture
    return torch.stack([draw_state((time, sizes.width), seed, sizes.state_sigma) for seed in seeds])


def test_patching_equals_hooks_on_the_models_own_forward_pass(random_decoder, bench):
    model = random_decoder("qwen3")
    trials, case = patch.measure(bench(Decoder(model)), CASES), CASES[0]
    ours, theirs = torch.tensor([case.recipient]), torch.tensor([case.donor])
    donor = model(theirs, output_hidden_states=True)

    def margin(output):
        return (output.logits[0, -1, case.tokens[1]] - output.logits[0, -1, case.tokens[0]]).item()

    for name, where in {
        "changed": (ours != theirs)[..., None],
        "last": (torch.arange(9) == 8)[:, None],
    }.items():
        with model.model.layers[2].register_forward_hook(
            lambda _layer, _args, output, where=where: torch.where(where, donor.hidden_states[3], output)
        ):
            patched = margin(model(ours))
        (trial,) = select(trials, pair=case.pair.key, site="layer.2", position=name)
        assert trial["shift"] == pytest.approx(patched - margin(model(ours)), abs=1e-4)
        assert trial["gap"] == pytest.approx(margin(donor) - margin(model(ours)), abs=1e-4)


def test_positions_are_named_by_their_role():
    case = Case(CASES[0].pair, (0, 1, 0, 1, *[0] * 9), (0, 2, 0, 2, *[0] * 9), 0)
    near = {"+1": [2], "+2": [4], "+3": [5], "+4": [6], "+5": [7], "+6": [8]}
    from_the_start = {role: [at + 13 for at in places] for role, places in patch.positions(case, Looped()).items()}
    assert from_the_start == {"changed": [1, 3], **near, "further": [9, 10, 11], "last": [12]}
    unequal = Case(CASES[0].pair, (0, 1, 5, 6, 7), (0, 2, 2, 5, 6, 7), 0)
    assert patch.positions(unequal, Looped()) == {"+1": [-3], "+2": [-2], "last": [-1]}


def test_the_handover_is_the_last_crossing():
    recovery = {"changed": [1, 0.2, 0.9, 0.3, 0], "last": [0, 0.6, 0.1, 0.7, 1]}
    rows = [{"position": p, "site": f"s{i}", "recovery": r} for p in recovery for i, r in enumerate(recovery[p])]
    assert patch.handover(rows) == "s3"
    assert patch.handover([row | {"recovery": 0.4} if row["recovery"] == 0.7 else row for row in rows]) is None


@pytest.mark.parametrize("constants", [{}, {"DIMENSIONS_A_COPY": 5}, {"DIMENSIONS_A_COPY": 5, "EFFICIENT_TOKENS": 1}])
def test_jacobians_equal_the_full_jacobian_summed_and_averaged(random_huginn, bench, monkeypatch, constants):
    """Padded; padded and in three copies, which do not divide the width; and in copies of each length alone."""
    for name, value in constants.items():
        monkeypatch.setattr(jacobians, name, value)
    model, prompts = random_huginn, [((1, 2, 3, 4), 7), ((5, 6, 7), 8)]
    expected = torch.zeros(16, 16)
    for tokens, seed in prompts:
        context, ids = model.context(len(tokens)), torch.tensor([tokens])
        initial = initial_states(model, len(tokens), [seed])
        injection = model.start(ids, context, initial).injection

        def through(blocks, x, context=context):
            for block in blocks:
                x = block(x, context)
            return x

        def recur(state, injection=injection):
            return through(model.core_block, model.adapter(torch.cat([state, injection], -1)))

        first = recur(initial)
        full = torch.autograd.functional.jacobian(lambda s: through(model.coda, model.ln_f(recur(s))), first)
        expected += full[0, 1:, :, 0, 1:].sum(0).mean(1)
    assert_close(jacobians.summed(bench(LoopedDepth(model, 2)), prompts, skip=1)[0], expected, atol=1e-4, rtol=1e-4)


def test_a_jacobian_fit_resumes_and_ignores_the_batch_size(random_huginn, bench, monkeypatch):
    stack, settings, calls = LoopedDepth(random_huginn, 2), LensSettings(prompts=6), []
    whole, trials = jacobians.fit(bench(stack, 8), CASES, settings)
    real = jacobians.summed

    def failing_once(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(jacobians, "summed", failing_once)
    with pytest.raises(KeyboardInterrupt):
        jacobians.fit(bench(stack, 1), CASES, settings)
    assert_close(jacobians.fit(bench(stack, 1), CASES, settings)[0], whole)
    assert len(calls) == 6 + 1
    assert all(row.prompts == 6 and row.half_sample_disagreement > 0 for row in trials)


def test_the_coda_lens_ranks_both_answers_as_a_stopped_run_does(random_huginn, bench):
    trials, case = lens.measure(bench(LoopedDepth(random_huginn, 3)), CASES, None), CASES[3]
    (trial,) = select(trials, pair=case.pair.key, lens="coda", step=1)
    state = initial_states(random_huginn, 9, [case.seed])
    for side, ids in enumerate((case.recipient, case.donor)):
        order = random_huginn(torch.tensor([ids]), 2, state)[0, -1].argsort(descending=True).tolist()
        assert trial["answer_ranks"][side] == order.index(case.tokens[side]) + 1
        assert trial["control_ranks"][side] == order.index(case.tokens[1 - side]) + 1


def test_a_flat_readout_ranks_nothing_first():
    assert ranks(torch.zeros(1, 5), torch.tensor([[2]])).item() == 5


def test_convergence_is_measured_against_the_final_output(random_huginn, bench):
    trials, case = depth.measure(bench(LoopedDepth(random_huginn, 3)), CASES, draws=2), CASES[1]
    state = initial_states(random_huginn, 9, [case.seed])
    early, final = (random_huginn(torch.tensor([case.recipient]), n, state)[0, -1].softmax(-1) for n in (1, 3))
    first, _, last = select(trials, kind="convergence", pair=case.pair.key)
    assert first["kl"] == pytest.approx(stats.entropy(final, early), rel=1e-2)
    assert last["kl"] == 0 < last["kl_floor"]


def test_edits_add_the_donors_direction_and_remove_the_recipients():
    state, directions = torch.tensor([[3.0, 4, 0]]), torch.tensor([[[2.0, 0, 0], [0, 0, 7]]])
    assert edit.displacement(state, directions, edit.Edit("add", 0, 0.5)).tolist() == [[0, 0, 2.5]]
    assert edit.displacement(state, directions, edit.Edit("remove", 0, 1)).tolist() == [[-3, 0, 0]]


def conflicts(lasts, depth=6):
    """Trials of pairs whose state wins through `lasts[pair]` recurrences."""
    return [
        {"kind": "intervention", "pair": pair, "jointly_correct": True, "arm": arm}
        | {"step": step, "remaining": depth - step}
        | {"outcome": whose["state" if step and depth - step <= last else "input"]}
        for pair, last in enumerate(lasts)
        for arm, whose in {
            "state": {"state": "donor", "input": "recipient"},
            "injection": {"state": "recipient", "input": "donor"},
        }.items()
        for step in range(depth)
    ]


@pytest.mark.parametrize(
    ("lasts", "follows", "memory", "censored"),
    [([0, 1, 2, 2] * 3, "input", 1.25, 0), ([4, 9] * 6, "state", 4.5, 6), ([1, 2], "undecided", 1.5, 0)],
)
def test_the_headline_recovers_a_known_memory(lasts, follows, memory, censored):
    section, summary = verdict.section(conflicts(lasts))
    assert (summary["follows"], summary["memory"]) == (follows, memory)
    assert summary["memory_low"] < memory < summary["memory_high"]
    assert section.tables["memory"][-1]["censored"] == censored
    assert ("lower bound" in section.text) == bool(censored)


def test_the_answer_says_where_the_verdict_reverses():
    assert "at most 2 recurrences left, it follows the state" in verdict.section(conflicts([2] * 12))[0].answer
    assert "follows the state" not in verdict.section(conflicts([0] * 12))[0].answer


def test_without_jointly_correct_pairs_there_is_no_headline():
    section, summary = verdict.section([row | {"jointly_correct": False} for row in conflicts([1])])
    assert summary["memory"] is None and "No pair is jointly correct" in section.text
