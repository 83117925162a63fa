import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import coconut_eval
from coconut_eval import stories
from coconut_eval.data.pairs import conflict_pairs
from coconut_eval.data.problems import Problem
from coconut_eval.evaluation import analyse
from coconut_eval.experiments import accuracy, conflict, edit, slots, trace
from coconut_eval.experiments.gate import gated
from coconut_eval.latent import loop
from coconut_eval.settings import EvaluationSettings
from coconut_eval.study import jacobians
from coconut_eval.study.interchange import slots_of
from coconut_eval.study.materials import Materials
from rlt.runs.files import read_rows
from rlt.runs.results import Report, Section, select
from rlt.runs.run import Run
from tests.readability import unexplained

LENS = {"first": 2, "most": 4}
QUICK = {"pairs": 12, "lens": LENS, "edit": {"validation_pairs": 4, "strengths": [1.0]}}
STORIES = conflict_pairs("test", 3, seed=0)
# The last donor is longer than its recipient.
PAIRS = [pair.problems for pair in STORIES]
PAIRS[2] = replace(PAIRS[2], donor=stories.stories("test", 1, 0, steps=3)[0].problem)


def run(folder, experiment, **options):
    return coconut_eval.run(experiment, out=str(folder), logger="none", **options)


@pytest.fixture(scope="module")
def materials(tiny):
    return Materials(tiny, EvaluationSettings(max_new_tokens=2))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run(tmp_path_factory.mktemp("whole"), "all", **QUICK)


def test_the_shipped_model_meets_its_targets(tmp_path):
    scores = run(tmp_path / "accuracy", "accuracy", pairs=192)
    for steps in (2, 3):
        own, mean, _ = select(scores.tables["accuracy_by_steps"], steps=steps, latents=6)
        assert (own["slots"], own["total"], mean["slots"]) == ("own", 192, "mean")
        assert own["rate"] >= 0.98 and mean["rate"] <= 0.3
    table = run(tmp_path / "conflict", "conflict", pairs=192).tables["interventions"]
    assert select(table, arm="feedback", subset="all", outcome="donor")[0]["rate"] >= 0.85
    for arm, whose in (("identity", "recipient"), ("feedback_and_answer_question", "donor")):
        assert select(table, arm=arm, subset="jointly_correct", outcome=whose)[0]["rate"] == 1


def test_a_report_is_a_function_of_its_trials(whole):
    *trials, _ = read_rows(whole.folder / "trials.jsonl")
    stored = json.loads((whole.folder / "results.json").read_text())["tables"]
    assert analyse(trials).tables | {"checks": stored["checks"]} == stored
    assert {"accuracy", "interventions", "trace", "lens", "edits", "slot_swaps", "slot_null"} <= stored.keys()
    assert "taught to rely on its slots" in whole.finding
    assert any("finite differences" in row["check"] for row in stored["checks"])


def test_edits_are_tested_where_validation_chose(whole):
    chosen = {(row["arm"], row["slot"], row["strength"]) for row in whole.tables["edit_choices"]}
    tested = {(row["arm"], row["slot"], row["strength"]) for row in select(whole.trials, split="test")}
    assert tested == chosen | {("identity", 1, 0.0)}
    search = [
        {"arm": arm, "slot": slot, "strength": strength, "count": count}
        for arm in edit.ARMS
        for slot, strength, count in [(1, 0.5, 2), (1, 2.0, 3), (3, 1.0, 3), (2, 1.0, 3)]
    ]
    assert {(row["slot"], row["strength"]) for row in edit.choose(search)} == {(2, 1.0)}


def test_an_edit_run_reuses_an_earlier_runs_lenses(whole, tmp_path, monkeypatch):
    monkeypatch.delattr("coconut_eval.study.lens_fits.jacobians")
    again = run(tmp_path, "edit", **QUICK | {"lens": LENS | {"fits": [str(whole.folder)]}})
    assert again.tables["edits"] == whole.tables["edits"]


def test_each_browsed_trial_has_the_questions_of_its_own_pair(whole):
    assert not unexplained(whole)
    groups = [one for section in whole.sections for one in section.trials]
    judged = [(trial, one.pairs[trial["pair"]]) for one in groups for trial in one.trials]
    for side in ("recipient", "donor"):
        answers = [
            (trial["answer"], pair._asdict()[f"{side}_answer"]) for trial, pair in judged if trial["outcome"] == side
        ]
        assert len(answers) > 100 and all(said == expected for said, expected in answers)


def test_with_no_solved_pair_every_intervention_fails_the_gate_and_keeps_its_tables(whole):
    wrong = {"jointly_correct": False, "donor_correct": False}
    report = analyse([row | wrong if "jointly_correct" in row else row for row in whole.trials])
    assert whole.summary["passed_gate"] and not report.summary["passed_gate"]
    assert (
        "falls short of the required accuracy of 95.0%: it solves 12/24" in report.finding
        and "slots give" not in report.finding
    )
    assert sum("falls short of the required accuracy" in section.text for section in report.sections) == 3
    assert select(report.tables["interventions"], subset="all") == select(whole.tables["interventions"], subset="all")
    assert all(row["rate"] is None for row in select(report.tables["interventions"], subset="jointly_correct"))


@pytest.mark.parametrize(("gate", "slot"), [(0.75, 2), (0.76, None)])
def test_the_gate_counts_prompts_and_withholds_the_used_slot(gate, slot):
    solved = [
        {"kind": "solved", "pair": pair, "recipient": f"r{pair}", "donor": f"d{pair}", "jointly_correct": bool(pair)}
        | {"recipient_correct": True, "donor_correct": bool(pair)}
        for pair in (0, 1)
    ]
    report = gated(
        Report("swaps", "Slot 2 is used.", {"sum_used_slot": 2}, [Section("Swaps", "")]), "slots", solved, gate
    )
    assert (report.summary["sum_used_slot"], "Slot 2" in report.finding) == (slot, bool(slot))


@pytest.mark.parametrize("channels", [("feedback",), ("question_kv",), ("answer_question",)])
def test_each_arm_equals_a_plain_forward_pass(tiny, materials, plain, channels):
    state = conflict.arm_run(materials.pair_runs(PAIRS), channels).state()
    for row, pair in enumerate(PAIRS):
        own, other = (tiny.vocabulary.prompt(problem.question) for problem in (pair.recipient, pair.donor))
        first = plain(tiny, own)[0][0]
        vectors, question = {
            "feedback": (plain(tiny, other)[0], own),
            "question_kv": (
                plain(tiny, other, lambda slot, vector, first=first: first if slot == 1 else vector)[0],
                own,
            ),
            "answer_question": (plain(tiny, own)[0], other),
        }[channels[0]]
        _, outputs = plain(tiny, question, lambda slot, _, vectors=vectors: vectors[slot - 1])
        assert_close(state.feedback[row], outputs[-1], atol=1e-4, rtol=1e-4)


def test_a_broken_control_stops_the_run(materials, tmp_path, monkeypatch):
    true = conflict.replayed
    monkeypatch.setattr(conflict, "replayed", lambda run, slots: true(run, slots.roll(1, 1)))
    with pytest.raises(ValueError, match="identity changes nothing"):
        conflict.measure(materials, Run(tmp_path, {}))


def test_every_swapped_run_equals_a_plain_forward_pass(tiny, materials, plain):
    runs = materials.pair_runs(PAIRS)
    own, other = (tiny.vocabulary.prompt(problem.question) for problem in (PAIRS[1].recipient, PAIRS[1].donor))
    given, found = plain(tiny, other)[0], list(slots.swaps(runs.recipient, runs.donor))
    assert [(first, last) for first, last, _ in found] == [(1, 1), (1, 2), (1, 3), (2, 2), (2, 3), (3, 3)]
    for first, last, swapped in found:
        span = range(first, last + 1)
        _, outputs = plain(tiny, own, lambda slot, vector, span=span: given[slot - 1] if slot in span else vector)
        assert_close(swapped.state().feedback[1], outputs[-1], atol=1e-4, rtol=1e-4)


def test_a_j_edit_is_the_steepest_way_to_the_donors_sum(tiny, materials, plain):
    pair, vocabulary = STORIES[0], tiny.vocabulary
    clean, prompt = materials.rollout([pair.recipient.problem]), vocabulary.prompt(pair.recipient.problem.question)
    own, fed = jacobians.jacobians(materials.looped, prompt), slots_of(clean)
    found = edit.moves(materials, {"native": own, "task": -own}, [pair], fed)
    for arm, to, step in (("native_jacobian", pair.donor, 0), ("final_answer", pair.hybrid, -1)):
        nudges = torch.zeros(3, 16, requires_grad=True)
        _, outputs = plain(tiny, prompt, lambda slot, one, by=nudges: one + by[slot - 1], materials.looped.closing)
        logits = tiny.network.lm_head(outputs[-1])
        (logits[vocabulary[str(to.values[step])]] - logits[vocabulary[str(pair.recipient.values[step])]]).backward()
        expected = torch.nn.functional.normalize(nudges.grad, dim=-1) * fed.norm(dim=-1, keepdim=True)
        assert_close(found[arm], expected, atol=1e-3, rtol=1e-3)
    edited = slots_of(edit.edited(clean, found["embedding"], slot=2, strength=0.5))
    assert_close(edited[0, :2] - fed[0, :2], torch.stack([torch.zeros(16), 0.5 * found["embedding"][0, 1]]))


def test_the_mean_leaves_out_a_problems_own_slots(tiny, tmp_path, monkeypatch):
    materials, replayed = Materials(tiny, EvaluationSettings(pairs=1, max_new_tokens=1)), []
    monkeypatch.setattr(accuracy, "replayed", lambda run, given: replayed.append(given) or run)
    accuracy.measure(materials, Run(tmp_path, {}))
    mean, noise = replayed  # of the longer problem, then the shorter
    assert_close(mean, materials.slots(materials.problems), atol=1e-4, rtol=1e-4)
    assert_close(noise.norm(dim=-1), mean.flip(0).norm(dim=-1))


def test_each_kind_of_donor_differs_as_it_says():
    for number, story in enumerate(stories.stories("test", 20, 0, steps=3)):
        for step, value in enumerate(("sum", "product")):
            different, crossed, same = (slots.pair_for(number, story, value, kind, 0) for kind in slots.PREDICTED)
            changed = {name for name in "abcd" if getattr(different.donor, name) != getattr(story, name)}
            assert changed <= [{"a", "b"}, {"c"}][step] and different.donor.values[step] != story.values[step]
            assert crossed.hybrid.values[-1] == crossed.donor.values[step] * [story.c, 1][step] + story.d
            assert len({one.values[-1] for one in crossed[1:]}) == 3
            assert same is None or (same.donor != story and same.donor.values[step:] == story.values[step:])


def test_the_null_tells_a_carried_value_from_a_disturbance():
    rng = np.random.default_rng(0)
    pairs = [{"own": 2 + row % 2, "given": int(rng.integers(4, 9)), "factor": 3, "offset": 1} for row in range(100)]
    carried = [str(3 * pair["given"] + 1) for pair in pairs]
    hit, constant, kept = slots.permutation_null(pairs, [carried, ["16"] * 100, ["7", "junk"] * 50])
    assert (hit["count"], hit["p_value"]) == (100, 0.001) and hit["null_rate"] == pytest.approx(0.21, abs=0.03)
    assert constant["count"] > 0 and constant["null_rate"] == constant["rate"] and constant["p_value"] == 1
    assert (kept["count"], kept["null_rate"]) == (0, 0)


def test_a_slot_that_carries_an_operand_does_not_count_as_using_the_value():
    null = [
        {"first": slot, "last": slot, "rate": 1 / slot, "p_value": p} for slot, p in ((1, 0.001), (2, 0.001), (3, 0.04))
    ]
    kept = [{"first": slot, "last": slot, "rate": share} for slot, share in ((1, 0.1), (2, 1.0), (3, 1.0))]
    assert slots.used_slot(null, kept)["first"] == 2
    assert slots.used_slot(null, kept[::2]) is None


def test_eligibility_follows_the_studys_rule(small):
    steps = ("<<2*8=16.00>>", "<<1+1=25>>", "<<9*9=81>>", "<<1+2=3>>")
    problem = Problem("From 1,250 at $25.00, in 2.16 days?", steps, "81.0")
    assert trace.eligible_values(problem, small.vocabulary) == {1: "16"}
    assert trace.eligible_values(replace(problem, steps=("<<=900>>", "<<=1/2>>", "<<=1>>")), small.vocabulary) == {
        3: "1"
    }
    wrong = trace.wrong_values(problem, Counter(["16", "25", "3", "7", "9"]), np.random.default_rng(0))
    assert len(wrong) == 32 and set(wrong) == {"7", "9"}


def test_a_rank_is_that_of_the_better_spelling():
    logits = torch.tensor([[0.0, 5.0, 3.0, 4.0], [9.0, 1.0, 2.0, 3.0]])
    assert trace.value_ranks(logits, torch.tensor([[0, 2], [1, 1]])).tolist() == [[3, 1], [1, 4]]
    assert trace.value_ranks(torch.zeros(1, 4), torch.tensor([[1, 1]])).tolist() == [[4]]


def test_the_trace_reads_slots_without_a_second_norm(whole, small):
    trial = select(whole.trials, kind="readout", problem=0, step=1)[0]
    prompt = small.vocabulary.prompt(stories.stories("test", 1, 0)[0].problem.question)
    logits = small.network.lm_head(loop.think(small.network, loop.read(small.network, [prompt]), 6)[1][0])
    assert trial["ranks"] == ((logits > logits[:, [small.vocabulary[trial["value"]]]]).sum(1) + 1).tolist()


def test_a_users_file_is_scored_as_numbers_and_traced(tmp_path):
    question = "Each box holds 4 red and 9 blue pens. Ann buys 8 boxes. How many pens does Ann have?"
    path = tmp_path / "mine.txt"
    path.write_text(
        f"{question}|| #### 104.00\n\n{question.replace('Ann', 'Ben')}||<<=13>> <<=104>> <<=50>> <<=105>> #### 105\n"
    )
    answers = run(tmp_path / "accuracy", "accuracy", data=str(path)).tables["answers"]
    assert [(row["origin"], row["correct"]) for row in answers] == [
        ("mine.txt, line 1", True),
        ("mine.txt, line 3", False),
    ]
    best = run(tmp_path / "trace", "trace", data=str(path)).tables["trace_best"]
    assert [row["problems"] for row in select(best, subset="all_three_eligible")] == [1, 1, 1]

    path.write_text(f"{question}|| #### 104\nAnn has 3 ducks.|| #### 3\n")
    with pytest.raises(ValueError, match=r"mine.txt, line 2: .* 'ducks'"):
        run(tmp_path / "refused", "all", data=str(path))
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": 193}, "192"),
        ({"pairs": 193, "data": "mine.txt"}, "192"),
        ({"experiment": "slots", "data": "mine.txt"}, "slots does not use data"),
        ({"prompts": "mine.csv"}, "all does not use prompts"),
        ({"experiment": "trace", "prompts": "mine.csv"}, "trace does not use prompts"),
        ({"experiment": "conflict", "data": "mine.txt", "prompts": "mine.csv"}, "one of them"),
        ({"experiment": "accuracy", "data": "mine.txt", "pairs": 8}, "use limit="),
        ({"experiment": "lens", "data": "mine.txt", "limit": 8}, "does not use limit"),
        ({"experiment": "lens", "prompts": "mine.csv", "lens": {"most": 64}}, "with prompts= does not use lens.most"),
        ({"experiment": "lens", "lens": {"jacobian": False}}, "does not use lens.jacobian"),
        ({"experiment": "conflict", "extra_arms": {"v": {"channels": ["later"]}}}, "is for swap, injection, state"),
        ({"experiment": "swap", "arms": EvaluationSettings().arms | {"mine": []}}, "does not use arms"),
        ({"experiment": "depth", "prompt": "Ann"}, "does not use prompt,"),
        ({"arms": EvaluationSettings().arms | {"donor": ["feedback"]}}, "another name"),
        ({"lens": {"most": 8}}, "set both"),
        ({"lens": {"shards": 2}}, "experiment=lens"),
        ({"arms": {"identity": ["feedback"]}}, "is the study's"),
        ({"arms": EvaluationSettings().arms | {"mine": ["feedback", "question_kv"]}}, "never acts"),
    ],
)
def test_impossible_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        EvaluationSettings(**options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_gives_the_cpus_answers(whole, tmp_path):
    found = run(tmp_path, "all", device="cuda", **QUICK)
    assert found.tables["interventions"] == whole.tables["interventions"]
    assert found.summary["accuracy"] == whole.summary["accuracy"]


def test_a_repeated_problem_counts_once(tmp_path):
    row = "Each box holds 4 red and 9 blue pens. Ann buys 8 boxes. How many pens does Ann have?|| #### {}\n"
    (tmp_path / "copies.txt").write_text(row.format("$104") * 300)
    results = run(tmp_path / "once", "accuracy", data=str(tmp_path / "copies.txt"))
    assert "solves 1/1" in results.finding and "299 more rows repeat" in results.finding
    assert not select(results.tables["accuracy"], slots="mean")
    (tmp_path / "copies.txt").write_text(row.format(104) + row.format(105))
    with pytest.raises(ValueError, match=r"line 2: this question has another answer in copies\.txt, line 1"):
        run(tmp_path / "refused", "accuracy", data=str(tmp_path / "copies.txt"))


def test_the_best_slot_is_chosen_on_validation(whole):
    trials = [
        row | {"correct": row["slot"] == 5} if row["kind"] == "validation_candidate" else row for row in whole.trials
    ]
    summary = analyse(trials).summary
    for row in select(whole.tables["lens"], slot=5):
        assert summary[f"best_{row['readout']}_accuracy"] == row["rate"]
    assert summary["best_direct_accuracy"] < max(row["rate"] for row in select(whole.tables["lens"], readout="direct"))


def test_the_check_of_the_splits_reads_the_stories_that_are_used(materials, monkeypatch):
    assert materials.check_splits()["error"] == 0
    told = stories.stories
    monkeypatch.setattr(stories, "stories", lambda split, count, seed: told("calibration", count, seed))
    with pytest.raises(ValueError, match="share nothing"):
        materials.check_splits()


def test_a_lens_is_fitted_in_inference_mode(whole, tmp_path):
    with torch.inference_mode():
        assert run(tmp_path, "lens", pairs=12, lens=LENS).tables["lens"] == whole.tables["lens"]
