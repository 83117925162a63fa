"""Each experiment finds the mechanism that was planted, through the public protocol alone."""

from itertools import permutations, product

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from rlt.runs.results import select
from tests.rlt.engine.toys import VALUES, Copier, Mirror, Reader, copying_pairs

LABELLED = "recipient recipient_answer donor donor_answer recipient_label donor_label"


def counts(results, table, by, **where):
    rows = select(results.tables[table], subset="all", **where)
    return {row[by]: (row["count"], row["total"]) for row in rows}


@pytest.mark.parametrize("planted", [[(1, 2)], [(2, 1)], [(0, 1), (0, 2)]])
def test_patching_names_the_planted_heads(examine, planted):
    results, layer = examine(Copier(planted), "patch", copying_pairs()), planted[0][0]
    assert results.summary["heads"] == {"Copier": {"site": f"layer.{layer}.{layer}", "heads": [h for _, h in planted]}}
    for row in select(results.tables["heads"], subset="all"):
        share = sum(row["site"].endswith(str(at)) and row["heads"] in (str(head), "all") for at, head in planted)
        assert row["recovery"] == share / len(planted)
    chosen_on, shown = ({row["pair"] for row in select(results.trials, purpose=p)} for p in ("validation", "chosen"))
    assert chosen_on and shown and not chosen_on & shown
    last = select(results.tables["patch"], subset="all", position="last")
    assert [row["recovery"] for row in last] == [float(step >= layer) for step in range(3)]
    assert [row["weights"][-1][1] for row in select(results.trials, kind="attention")] == [0, 1, 1, 0]


def test_an_arm_narrows_to_a_head_or_a_position(examine):
    arms = {f"head{head}": {"channels": ["attention"], "layers": [1], "heads": [head]} for head in (1, 2)}
    arms |= {f"at{position}": {"channels": ["tokens"], "positions": [position]} for position in (1, 2)}
    results = examine(Copier(), "swap", copying_pairs()[:10], extra_arms=arms)
    moved = counts(results, "interventions", "arm", step=1, outcome="donor")
    assert {arm for arm, count in moved.items() if count == (10, 10)} == {"all_channels", "only tokens", "head2", "at1"}
    assert set(moved.values()) == {(10, 10), (0, 10)}
    with pytest.raises(ValueError, match=r"computed in the layers \[0, 1, 2\] only"):
        examine(Copier(), "swap", copying_pairs(), extra_arms={"deep": {"channels": ["attention"], "layers": [3]}})


def test_depth_probes_lenses_and_look_agree_on_where_the_answer_arrives(examine):
    results = examine(Copier(), "all", copying_pairs(), lens={"prompts": 4}, subspace={"ranks": [4], "descent": 1})
    assert [count for count, _ in counts(results, "depth", "layers").values()][1:] == [results.summary["pairs"]] * 2
    assert [row["rate"] == 1 for row in select(results.tables["probes"], lens="probe")] == [False, True, True]
    assert results.summary["readable_from"] == {"Copier": {"logit": "layer.1", "jacobian": "layer.1"}}
    look = examine(Copier(), "look", prompt="c x ?", top=1)
    assert look.summary["answer"] == "c"
    assert [row["token"] for row in look.tables["top_tokens"]][1:] == ["c", "c"]


def test_probes_read_the_files_labels(examine):
    rows = [(*row, *[row[0].split()[1]] * 2) for row in copying_pairs()]  # the first filler, which is never copied
    assert examine(Copier(), "probe", rows, LABELLED).summary["probe_accuracy"] < 0.6
    value_first = examine(
        Mirror(), "probe", [(a, a[::-1], b, b[::-1], x, y) for a, x, b, y in copying_pairs()], LABELLED, position=-1
    )
    assert value_first.summary["probe_accuracy"] == 1
    with pytest.raises(ValueError, match="has two labels"):
        examine(Copier(), "probe", [*rows, ("a x x x ?", "a", "d z ?", "d", "y", "z")], LABELLED)


def reading_pairs():
    """The last value and the last filler are the answer; what comes before them only makes the prompts differ."""
    return [
        (f"{junk} {a} {first} ?", a, f"{junk} {b} {second} ?", b, a, b)
        for number, junk in enumerate(map(" ".join, product("xyz", repeat=4)))
        for (a, b), (first, second) in [
            (list(permutations(VALUES, 2))[number % 12], ("xy", "yz", "zx", "yx", "zy")[number % 5])
        ]
    ]


def test_the_subspace_is_the_planted_one(examine):
    results = examine(Reader(), "subspace", reading_pairs(), LABELLED, subspace={"ranks": [1, 3], "descent": 200})
    assert results.summary["smallest_rank"] == 3  # four values span three directions
    assert results.summary["learned_subspace_rate"] == 1 > results.summary["random_subspace_rate"]
    basis = load_file(results.folder / "subspaces.safetensors")["rank_3"]
    assert basis[:4].square().sum() > 2.5


def test_a_loop_over_tokens_aligns_unequal_prompts_at_their_ends_and_writes_longer_answers(examine):
    rows = [("a x z ?", "a z", "y y b x z ?", "b z"), ("c y ?", "c y", "d x ?", "d x")]
    results = examine(Reader(), "swap", rows)
    assert (results.summary["jointly_correct"], results.summary["unequal_length"]) == (2, 1)
    for table, steps in {"interventions": [1], "interventions_unequal_length": [1, 2, 3]}.items():
        assert counts(results, table, "remaining", arm="only number", outcome="donor") == dict.fromkeys(steps, (1, 1))
    assert counts(results, "interventions", "remaining", arm="all_channels", outcome="donor") == {1: (1, 1)}
    stopped = counts(examine(Reader(), "depth", rows), "depth", "tokens")
    assert (stopped[0], stopped[-1]) == ((2, 2), (0, 2))


def test_a_grid_with_two_states(examine):
    boards = [" ".join(cells) for cells in product("xyz", repeat=3)]
    rows = [(f"{board} a", f"a {board[::-1]}", f"{board} b", f"b {board[::-1]}") for board in boards]
    results = examine(Mirror(), "all", rows, lens={"prompts": 2}, subspace={"ranks": [1], "descent": 1})
    pairs = results.summary["pairs"]
    assert results.summary["jointly_correct"] == pairs and results.summary["memory"] == 1
    assert counts(results, "interventions", "step", arm="only scratch", outcome="donor")[3] == (pairs, pairs)
    assert results.summary["readable_from"]["Mirror"]["logit"] == "recurrence.1"
    assert select(results.tables["patch"], site="recurrence.3", position="last")[0]["recovery"] == 1
    assert select(results.tables["patch"], site="recurrence.3", position="changed")[0]["recovery"] == 0


def test_a_step_that_hides_its_gradient_gets_no_jacobian_lens(examine):
    class Detached(Copier):
        def step(self, state, inputs, k):
            with torch.set_grad_enabled(torch.is_grad_enabled() and k == 2):  # as in truncated backpropagation
                return super().step(state._replace(hidden=state.hidden + 1), inputs, k)

    with pytest.raises(ValueError, match="Jacobians would be wrong"):
        examine(Detached(), "lens", copying_pairs())
    assert examine(Detached(), "lens", copying_pairs(), lens={"jacobian": False}).tables["lens"]


def test_steps_that_grow_with_the_prompt_are_not_mixed_in_one_table(examine):
    class Growing(Mirror):
        def steps(self, inputs):
            return inputs.shape[1]

    with pytest.raises(ValueError, match="another number of steps on 4 tokens"):
        examine(Growing(), "lens", [("a x y", "y x a", "b x y", "y x b"), ("a x y z", "z y x a", "b x y z", "z y x b")])


def test_the_batch_size_changes_no_lens_and_no_subspace(examine):
    class Mixing(Copier):
        def coda(self, state, inputs):
            return (state.hidden[:, -1] + state.tokens[:, -1]).tanh()

        def readout(self, state, inputs):
            return self.unembed(self.coda(state, inputs))

    rows = [(a + " ?" * (at % 3), x, b + " ?" * (at % 3), y) for at, (a, x, b, y) in enumerate(copying_pairs())]
    whole, singly = (
        [
            examine(Mixing(), name, rows, batch_size=size, subspace={"ranks": [2], "descent": 5})
            for name in ("lens", "subspace")
        ]
        for size in (64, 1)
    )
    assert whole[0].tables["jacobians"] == [pytest.approx(row, abs=1e-5) for row in singly[0].tables["jacobians"]]
    assert_close(*(load_file(runs[1].folder / "subspaces.safetensors") for runs in (whole, singly)), atol=1e-4, rtol=0)


def test_a_recipient_with_several_donors_counts_once_in_depth(examine):
    rows = [("a x ?", "a", f"{value} x ?", value) for value in "bcd"] + [("a y ?", "d", "b y ?", "b")]
    assert examine(Copier(), "depth", rows).summary["accuracy"] == 0.5


def test_a_subspace_that_holds_the_answer_is_not_said_to_hold_the_label(examine):
    rows = [(*row[:4], "one", "one" if number % 2 else "two") for number, row in enumerate(reading_pairs())]
    results = examine(Reader(), "subspace", rows, LABELLED, subspace={"ranks": [9], "descent": 1})
    assert results.summary["smallest_rank"] is None and "where the labels are the same" in results.finding


def test_a_loop_over_slots_needs_only_to_say_so(examine):
    model = Copier()
    model.over, model.step_name = "slots", "slot"
    results = examine(model, "lens", copying_pairs(), lens={"prompts": 2, "sites": 1})
    assert results.summary["readable_from"]["Copier"]["logit"] == "slot.3"  # what step 1 gave


def test_prompts_that_differ_only_as_text_are_one_prompt(examine):
    with pytest.raises(ValueError, match="same tokens, and would count twice"):
        examine(Copier(), "depth", [("a x ?", "a", "b x ?", "b"), ("a  x ?", "a", "b  x ?", "b")])
    rows = [("a x ?", "a", "b x ?", "b", "calibration"), ("a  x ?", "a", "c x ?", "c", "test")]
    with pytest.raises(ValueError, match="lie in two splits"):
        examine(Copier(), "depth", rows, "recipient recipient_answer donor donor_answer split")


def test_pairs_of_unequal_length_alone_still_have_a_control_and_get_no_verdict(examine):
    rows = [("a x ?", "a", "b x y ?", "b")]
    assert any("identity" in row["check"] for row in examine(Copier(), "patch", rows).tables["checks"])
    with pytest.raises(ValueError, match="needs test pairs of equal token length"):
        examine(Copier(), "state", rows)


def test_too_few_pairs_leave_out_what_needs_a_split_and_say_so(examine):
    results = examine(Copier(), "all", copying_pairs()[:3])
    assert not {"probe", "subspace", "edit"} & set(results.summary["experiments"])
    assert "probe was left out, since" in results.sections[-2].text
    with pytest.raises(ValueError, match="a subspace needs pairs"):
        examine(Copier(), "subspace", copying_pairs()[:3])
