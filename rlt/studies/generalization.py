"""`study=generalization`: accuracy past the training length, and what makes it fall."""

from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, select
from rlt.studies.spread import capable, drawn, each_seed, failures, in_words, spread, trainings

# (task, length): the RLT and the Transformer in the README of yifanzhang-pro/recurrent-looped-tranformer,
# with 26 to 29 million parameters. It gives s5 on validation, which stands here at the training length.
PUBLISHED = {
    ("parity", 256): (1.0, 0.501),
    ("parity", 1024): (None, None),
    ("s5_swaps", 256): (0.973, 0.009),
    ("s5_swaps", 512): (0.557, None),
    ("mod5", 63): (0.934, 0.332),
    ("mod5", 255): (0.214, 0.204),
    ("lookup", 64): (None, None),
    ("s5", 32): (0.025, 0.005),
}

TERMS = {
    "paper_rlt_rate": "The accuracy that the RLT's paper gives for its own, much larger RLT.",
    "paper_transformer_rate": "The accuracy that the paper gives for its Transformer.",
}
DIFFERENCES = (
    "Our training differs from the paper's. We lengthen programs as validation passes, and supervise the answer "
    "after every token. The paper's runs took 2,000 steps of 512 examples (5,000 for mod5); the table of trainings "
    "gives ours. The variants differ in their attention windows as well as in feedback, as that table shows: a "
    "window of 1 sees no earlier token. The recipes were tuned for rlt, and the other models take them as they are. "
    "For a fair comparison of the models, run study=controls."
)


def analyse(trials: list[Row]) -> Report:
    trained, tests = trainings(trials), select(trials, kind="accuracy", command="rlt.train")
    table = spread(tests, ["task", "model", "length"])
    windows = {row["task"]: row["windows"] for row in select(trials, kind="summary", command="rlt.train", model="rlt")}
    headline = [
        row | {"windows": windows[task], "paper_rlt_rate": paper[0], "paper_transformer_rate": paper[1]}
        for (task, length), paper in PUBLISHED.items()
        for row in select(table, task=task, model="rlt", length=length)
    ]
    figure = figures.lines(drawn(table), "length", series="model", panel="task", ylabel="test accuracy", log="x")
    text = f"The means are over all seeds, failures included, and a band is the range over seeds. {DIFFERENCES}"
    tables = {"accuracy_spread": table, "accuracy": each_seed(tests, ["length"]), "published": headline}
    sections = [
        Section("Accuracy by length", text, {"accuracy": figure}, tables, terms=TERMS),
        *_causes(trials),
        *_routes(trials),
        trained,
    ]
    results = "; ".join(f"{in_words(row)} on {row['task']} at length {row['length']:,}" for row in headline)
    finding = failures(trained)
    if headline:
        seen = "; ".join(f"{task} {sizes}" for task, sizes in windows.items())
        finding = (
            f"As the mean over seeds, the RLT scores {results}.\nIts decoder, encoder and cross-attention see these "
            f"numbers of tokens: {seen}. {finding}"
        )
    summary = {f"{row['task']}/accuracy_at_{row['length']}": row["mean_rate"] for row in headline}
    return Report("How far past its training length does the RLT hold?", finding, summary, sections, headline)


def _causes(trials: list[Row]) -> list[Section]:
    runs = select(trials, kind="summary", command="rlt.evaluate")
    kept = {(row["condition"], row["index"]): row["kept"] for row in runs}
    tests = [
        row | {"kept": kept[row["condition"], row["index"]]}
        for row in select(trials, kind="accuracy", command="rlt.evaluate")
    ]
    if not tests:
        return []
    table = spread(tests, ["task", "kept", "length"])
    text = (
        "An RLT trained with unlimited attention is tested with the older entries of one channel removed "
        "at every token. The weights do not change. Accuracy that stays the same rules that channel's growth out as "
        "the cause."
    )
    figure = figures.lines(drawn(table), "length", series="kept", panel="task", ylabel="test accuracy", log="x")
    tables = {"cause_spread": table, "causes": each_seed(tests, ["kept", "length"])}
    return [Section("Why accuracy falls with length", text, {"causes": figure}, tables)]


def _routes(trials: list[Row]) -> list[Section]:
    rows = select(capable(trials, "rlt.intervene"), kind="interventions", subset="jointly_correct", outcome="donor")
    if not rows:
        return []
    text = (
        "Donor answers at a short length, which these models solve. Where output_state alone falls short of "
        "all_channels, the model rereads part of its state from earlier tokens instead of carrying it."
    )
    tables = {"route_spread": spread(rows, ["task", "model", "length", "arm"]), "routes": each_seed(rows, ["arm"])}
    return [Section("Is the whole state carried?", text, tables=tables)]
