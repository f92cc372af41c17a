"""The results as Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from benchmarks.results import Figure, Record, Results
from benchmarks.targets import TARGETS, Target


def report(results: Results) -> str:
    records = results.workloads
    parts = [_details(results, name, record) for name, record in records.items()]
    rows = (_judge(results, target) for target in TARGETS if target.figure.workload in records)
    parts += ["## Targets", _table(["Workload", "Target", "Median", "Range", "Result"], rows)]
    parts += sorted({record.machine for record in records.values()})
    parts += sorted({record.llama for record in records.values() if record.llama})
    if results.quick:
        parts.append("This was a --quick run, whose figures mean nothing.")
    return "\n\n".join(parts)


def number(value: float) -> str:
    """With enough digits to tell 0.968 from 0.97."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _judge(results: Results, target: Target) -> list[str]:
    record = results.workloads[target.figure.workload]
    goal = f"{target.relation} {target.bound:,g}{target.unit}" if target.relation else ""
    values = target.values(results)
    if not values:
        return [target.label, goal, "", "", "failed" if record.failures else "skipped"]
    middle = median(values)
    verdict = ("met" if target.is_met(middle) else "**missed**") if target.relation else ""
    if failed := len(record.failures):
        verdict += f" ({failed} of {failed + len(record.rounds)} rounds failed)"
    return [target.label, goal, number(middle) + target.unit, _range(values), verdict.strip()]


def _details(results: Results, workload: str, record: Record) -> str:
    parts = [f"### {workload} ({record.seconds:.0f} s)"]
    if record.rounds:
        cases = record.rounds[0]
        metrics = list(
            dict.fromkeys(
                name for case in cases.values() for figures in case.values() for name in figures
            )
        )

        def rows() -> Iterator[list[str]]:
            for case, contenders in cases.items():
                for contender in contenders:
                    figures = (Figure(workload, case, contender, metric) for metric in metrics)
                    yield [case, contender, *(_cell(each.values(results)) for each in figures)]

        parts.append(_table(["Case", "Contender", *metrics], rows()))
    parts += [f"A round failed: {failure}" for failure in record.failures]
    return "\n\n".join(parts)


def _cell(values: Sequence[float]) -> str:
    if len(values) < 2:
        return "".join(map(number, values))
    return f"{number(median(values))} ({_range(values)})"


def _range(values: Sequence[float]) -> str:
    return f"{number(min(values))}–{number(max(values))}" if len(values) > 1 else ""


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])
