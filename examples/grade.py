"""Grades programs against a folder of test cases, each a NAME.in with its NAME.out.

    python3 examples/grade.py CASES SUBMISSION.py...

Every case gets a fresh sandbox, and the expected output never enters one. Prints a line for each
submission, and exits with 0 if all were accepted, 1 if not, and 2 if grading itself failed.
"""

from __future__ import annotations

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

import emberd

ACCEPTED = "accepted"
VERDICTS = {"timeout": "time limit exceeded", "memory_limit": "memory limit exceeded"}


@dataclass
class Case:
    name: str
    stdin: str
    expected: str


def read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from error


def load_cases(folder: Path) -> list[Case]:
    names = sorted({path.stem for path in folder.iterdir() if path.suffix in (".in", ".out")})
    if not names:
        raise ValueError(f"{folder} has no NAME.in and NAME.out")
    return [Case(name, read(folder / f"{name}.in"), read(folder / f"{name}.out")) for name in names]


def lines(text: str) -> list[str]:
    """Space at the end of a line, or of the output, does not count."""
    return [line.rstrip() for line in text.rstrip().split("\n")]


def judge(result: emberd.Result, case: Case) -> str:
    if not result.ok:
        return VERDICTS.get(result.status, "runtime error")
    if result.truncated:
        return "output limit exceeded"
    return ACCEPTED if lines(result.stdout) == lines(case.expected) else "wrong answer"


def grade(client: emberd.Client, code: str, cases: list[Case], seconds: float) -> list[str]:
    """The verdict on each case, in their order."""
    inputs = [case.stdin for case in cases]
    # CPU time is the limit, since it does not depend on load. The clock catches one that sleeps.
    with client.batch_inputs(code, inputs, cpu_timeout=seconds, timeout=5 + 3 * seconds) as items:
        verdicts = {item.index: judge(item.result, cases[item.index]) for item in items}
    return [verdicts[index] for index in range(len(cases))]


def report(client: emberd.Client, submission: Path, cases: list[Case], seconds: float) -> bool:
    """Prints the score and the first failure. Returns whether every case passed."""
    try:
        code = read(submission)
    except ValueError as error:
        print(f"{submission}: 0/{len(cases)} {error}")
        return False
    verdicts = grade(client, code, cases, seconds)
    failures = (f"{it} on {case.name}" for it, case in zip(verdicts, cases) if it != ACCEPTED)
    summary = next(failures, ACCEPTED)
    print(f"{submission}: {verdicts.count(ACCEPTED)}/{len(cases)} {summary}")
    return summary == ACCEPTED


def main() -> int:
    parser = argparse.ArgumentParser(description="Grades programs against test cases.")
    parser.add_argument("cases", type=Path, help="a folder of NAME.in and NAME.out")
    parser.add_argument("submissions", type=Path, nargs="+")
    parser.add_argument("--seconds", type=float, default=2, help="CPU time for each case")
    args = parser.parse_args()
    try:
        cases = load_cases(args.cases)
        with emberd.Client() as client:
            passed = [report(client, path, cases, args.seconds) for path in args.submissions]
    except (OSError, ValueError, emberd.EmberdError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
