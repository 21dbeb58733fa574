"""Check the stock presets on real architectures, built on the meta device.

    python -m benchmarks.survey              # everything
    python -m benchmarks.survey swin Llava   # the models whose names contain one of these

Each result is compared with facts that do not come from hydra_optim. A check is right, refused
(a ConfigError) or wrong. The exit status is 1 if any is wrong or over 5% of the models refuse.
"""

import argparse
import sys
from collections import Counter

from benchmarks import survey_timm, survey_transformers
from benchmarks.survey_checks import Verdict, judge

SUITES = {"timm": survey_timm, "transformers": survey_transformers}
MOST_REFUSED = 0.05


def run_suite(title, suite, names):
    """Print what is not right, then the counts. Returns whether the suite passed."""
    checks, models = Counter(), Counter()
    for name in names:
        worst = Verdict.RIGHT
        for label, check in suite.checks(name):
            verdict, detail = judge(check)
            checks[label, verdict] += 1
            worst = max(worst, verdict)
            if verdict is not Verdict.RIGHT:
                print(f"{verdict.name.lower()}: {name}, {label}: {detail}", flush=True)
        models[worst] += 1
    print(f"\n| {title} | right | refused | wrong |\n|---|---|---|---|")
    for label in dict.fromkeys(label for label, _ in checks):
        print(f"| {label} | {' | '.join(str(checks[label, verdict]) for verdict in Verdict)} |")
    print(f"| **models** | {' | '.join(str(models[verdict]) for verdict in Verdict)} |\n")
    return not models[Verdict.WRONG] and models[Verdict.REFUSED] <= MOST_REFUSED * len(names)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="survey only models whose names contain one")
    parts = parser.parse_args(arguments).parts or [""]
    results = []
    for title, suite in SUITES.items():
        if names := [name for name in suite.names() if any(part in name for part in parts)]:
            results.append(run_suite(title, suite, names))
    if not results:
        parser.error(f"no model's name contains any of {parts}")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
