"""A study's search: every condition tries the same recipes on a seed of its own, and keeps the best in validation."""

from rlt.options import FILE_TASKS, Condition, Study, TrainSettings
from rlt.runs.files import Row
from rlt.runs.results import Section, group, without_kind
from rlt.settings import Settings

TERMS = {
    "recipe": "The name of the overrides that were tried.",
    "overrides": "What the recipe adds to the condition's first command.",
    "length": "The longest length that the curriculum reached.",
    "accuracy_rate": "The validation accuracy at that length, at the end of the training.",
    "validation_loss": "The validation loss at the end of the training.",
    "chosen": "Whether the study's seeds were trained with this recipe.",
}


def with_recipe(condition: Condition, overrides: str) -> Condition:
    first, *later = condition.commands
    return condition.model_copy(update={"commands": (f"{first} {overrides}", *later)})


def require_searchable(name: str, condition: Condition, planned: list[Settings]) -> None:
    trains = condition.commands[0].split()[0] == "rlt.train"
    if not (trains and isinstance(planned[0], TrainSettings) and planned[0].task.name not in FILE_TASKS):
        raise ValueError(f"study.search needs every condition to start with rlt.train on a task, and {name} does not")


def require_own_seed(plan: Study, first_seed: int) -> None:
    if plan.search and first_seed <= plan.search_seed < first_seed + plan.seeds:
        raise ValueError(f"study.search_seed={plan.search_seed} is one of the study's own seeds; choose another")


def candidate(name: str, recipe: str, overrides: str, last: Row | None) -> Row:
    """`last` is the training's last validation. One that diverged has none, and loses to any other."""
    last = last or {"length": 0, "accuracy": None, "validation_loss": None}
    measured = {"length": last["length"], "accuracy_rate": last["accuracy"], "validation_loss": last["validation_loss"]}
    return {"kind": "candidate", "condition": name, "recipe": recipe, "overrides": overrides} | measured


def with_choices(candidates: list[Row]) -> list[Row]:
    """Each row, with whether it is the best of its condition."""
    judged = []
    for _, tried in group(candidates, ["condition"]):
        best = max(tried, key=lambda row: (row["length"], row["accuracy_rate"] or 0, -(row["validation_loss"] or 0)))
        judged += [row | {"chosen": row is best} for row in tried]
    return judged


def section(trials: list[Row], seed: int) -> Section:
    text = (
        f"Every condition was trained once with each recipe, on seed {seed}, which no other table uses. It kept the "
        "recipe whose curriculum got furthest. Ties went to the higher validation accuracy, and then to the lower "
        "validation loss. No test result took part in the choice."
    )
    return Section("The search", text, tables={"search": without_kind(trials, "candidate")}, terms=TERMS)
