"""The required accuracy, for a preset that intervenes on pairs."""

from dataclasses import replace

from toolz import unique

from rlt.causal.gate import gate_failure
from rlt.causal.rates import rate_among
from rlt.mechanism.baseline import accuracy
from rlt.runs.files import Row
from rlt.runs.results import Report, select

CAVEAT = "Below the required accuracy, this describes the pairs and is no conclusion about the model."


def gated(report: Report, experiment: str, trials: list[Row], gate: float) -> Report:
    """Below it, the report keeps its tables and loses its conclusions."""
    judged = [row for row in trials if "jointly_correct" in row]
    if not judged:
        return report
    if solved := select(judged, kind="solved"):
        failure = gate_failure("The model", accuracy(solved), gate, f"its prompts for the experiment {experiment}")
    else:  # format 1 says only whether both prompts of a pair were solved
        pairs = list(unique(judged, lambda row: (row.get("split"), row.get("value"), row.get("donor"), row["pair"])))
        both = rate_among(pairs, lambda row: row["jointly_correct"])
        failure = gate_failure("The model", both, gate, f"its pairs for the experiment {experiment}")
    summary = report.summary | {"gate": gate, "passed_gate": not failure}
    if not failure:
        return replace(report, summary=summary)
    first, *others = report.sections
    summary |= dict.fromkeys(name for name in summary if name.endswith("_used_slot"))
    sections = [replace(first, answer="", text=f"{failure} {first.text} {CAVEAT}"), *others]
    return replace(report, finding=failure, summary=summary, sections=sections)
