"""Which runs are seeds of one condition, and what each condition is called.

Runs belong together only if nothing but a seed is known to differ. In doubt they stay apart, since a mean over unlike
runs would look like any other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from toolz import dissoc, groupby

from rlt.comparison.finished import MODEL_KEYS, WEIGHTS_KEYS, Finished, studied_weights
from rlt.runs.files import Row
from rlt.runs.overrides import literal
from rlt.runs.provenance import digest
from rlt.runs.run import PLACEMENT

TRAINED = "trained."  # before a setting of the training that made the studied model
DRAWN = ("data", "pairs", "model_tokens", "control_tokens")  # hashes that follow the seed, where no file is read
GENERATED = (None, "register")  # the values of `prompts` and `data` that name no file
MOST_IN_LABEL = 3
HASH_DIGITS = 8


@dataclass(frozen=True)
class Condition:
    runs: list[Finished]
    settings: dict[str, str]
    hashes: dict[str, str] = field(default_factory=dict)  # named in a label only where the settings are alike


def conditions_of(runs: Sequence[Finished]) -> list[Condition]:
    alone = [_alone(run) for run in runs]
    _refuse_repeats(alone)
    alike = groupby(lambda one: digest([one.settings, one.hashes]), alone).values()
    joined = [replace(members[0], runs=[one.runs[0] for one in members]) for members in alike]
    return [part for condition in joined for part in _independent(condition)]


def condition_of(runs: list[Finished]) -> Condition:
    """Runs that are known to be seeds of one command, as a study's are."""
    return replace(_alone(runs[0]), runs=runs)


def _alone(run: Finished) -> Condition:
    """Where the model's training is known, its settings stand in the place of the model's name and weights."""
    settings, hashes = _settings(run.record), _hashes(run.record)
    if run.training:
        settings |= {key: "trained" for key in MODEL_KEYS if key in settings}
        settings |= {TRAINED + key: value for key, value in _settings(run.training).items()}
        trained = _hashes(run.training) | {"objects": _objects(run.training)}
        hashes = dissoc(hashes, *WEIGHTS_KEYS) | {TRAINED + key: value for key, value in trained.items()}
    return Condition([run], settings, hashes)


def _settings(record: Row) -> dict[str, str]:
    code = record.get("code")
    made_by = digest([code["source"], code["libraries"]])[:HASH_DIGITS] if code else "unrecorded"
    return {"command": record["command"], **_flat(dissoc(record["config"], "seed", *PLACEMENT)), "code": made_by}


def _flat(config: Row, prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in config.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: literal(value)}
    return flat


def _hashes(record: Row) -> dict[str, str]:
    reads_file = any(record["config"].get(key) not in GENERATED for key in ("prompts", "data"))
    return record["hashes"] if reads_file else dissoc(record["hashes"], *DRAWN)


def _objects(record: Row) -> str:
    """The hash of the model, task and plugin as they stood in memory, hooks included."""
    return record.get("code", {}).get("objects", "unrecorded")


def _refuse_repeats(alone: list[Condition]) -> None:
    def identity(one: Condition) -> str:
        (run,) = one.runs
        return digest([one.settings, one.hashes, run.seed, run.record["hashes"], _objects(run.record)])

    for first, *others in groupby(identity, alone).values():
        if others:
            one, other = first.runs[0].folder, others[0].runs[0].folder
            repeat = f"{one} is given twice" if one == other else f"{one} and {other} hold the same run"
            raise ValueError(f"{repeat}, and would count as two seeds; leave one out")


def _independent(condition: Condition) -> list[Condition]:
    """Parts in which the runs are seeds on one model, or one run on each of several training seeds.

    Two seeds on each of three models are not six replicates.
    """
    runs = condition.runs
    if len({studied_weights(run.record) for run in runs}) == 1:
        return [
            replace(condition, runs=members, hashes=condition.hashes | {"objects": objects})
            for objects, members in groupby(lambda run: _objects(run.record), runs).items()
        ]
    if len({run.training_seed for run in runs}) == len(runs):
        return [condition]
    if len(by_seed := groupby(lambda run: run.seed, runs)) > 1:
        parts = [
            replace(condition, runs=members, settings=condition.settings | {"seed": str(seed)})
            for seed, members in by_seed.items()
        ]
    else:
        parts = [
            replace(condition, runs=members, hashes=condition.hashes | {"weights": weights})
            for weights, members in groupby(lambda run: studied_weights(run.record), runs).items()
        ]
    return [one for part in parts for one in _independent(part)]


def differences(conditions: Sequence[Condition]) -> list[str]:
    """The settings in which conditions differ. That another command has no such option is no difference."""

    def differs(key: str) -> bool:
        scope = TRAINED + "command" if key.startswith(TRAINED) else "command"
        commands = {one.settings[scope] for one in conditions if key in one.settings}
        return len({one.settings.get(key) for one in conditions if one.settings.get(scope) in commands}) > 1

    return list(filter(differs, dict.fromkeys(key for one in conditions for key in one.settings)))


def labels(conditions: Sequence[Condition]) -> list[str]:
    """Each label has every setting that differs. If those are many, it has enough of them, and ends in dots."""
    if len(conditions) == 1:
        return ["all runs"]
    keys, settings = differences(conditions), [one.settings for one in conditions]
    named = keys if len(keys) <= MOST_IN_LABEL else _enough(keys, settings)
    words = [[f"{key}={one[key]}" for key in named if key in one] for one in settings]
    for twins in groupby(lambda index: tuple(words[index]), range(len(conditions))).values():
        hashes = [conditions[index].hashes for index in twins]
        needed = _enough(list(dict.fromkeys(key for one in hashes for key in one)), hashes)
        for index, own in zip(twins, hashes, strict=True):
            words[index] += [f"{key}={own[key][-HASH_DIGITS:]}" for key in needed if key in own]
    more = ["..."] if named != keys else []
    return [", ".join([*(own or [f"no {(named or ['difference'])[0]}"]), *more]) for own in words]


def _enough(keys: list[str], rows: list[dict[str, str]]) -> list[str]:
    """Those of `keys` that tell more of the rows apart than the ones before them."""

    def distinct(chosen: list[str]) -> int:
        return len({tuple(row.get(key) for key in chosen) for row in rows})

    chosen: list[str] = []
    for key in keys:
        if distinct([*chosen, key]) > distinct(chosen):
            chosen.append(key)
    return chosen
