"""Check the stock presets on real architectures, built on the meta device.

    python -m benchmarks.survey                                   # all that were fitted to
    python -m benchmarks.survey unseen                            # those that were not
    python -m benchmarks.survey timm diffusers --models swin Flux
    python -m benchmarks.survey torchvision --example             # as with example=

Each plan is compared with facts that do not come from hydra_optim. It is right, warned of, refused
(a ConfigError) or wrong in silence. The exit status is 1 if any is wrong, or if more than one in
ten is warned of or refused.
"""

import argparse
from collections import Counter

from benchmarks.survey import (
    fields,
    libraries,
    other_libraries,
    sampled,
    timm_suite,
    transformers_suite,
    unseen,
)
from benchmarks.survey.checks import Verdict, judge
from benchmarks.survey.flow import WITH_EXAMPLES, Suite

SUITES = {
    "timm": timm_suite,
    "transformers": transformers_suite,
    "torchvision": Suite(libraries.torchvision_models),
    "diffusers": Suite(libraries.diffusers_models),
    "open_clip": Suite(libraries.open_clip_models),
    "segmentation_models_pytorch": Suite(libraries.segmentation_models),
    "monai": Suite(other_libraries.monai_models),
    "torchaudio": Suite(other_libraries.torchaudio_models),
    "ultralytics": Suite(other_libraries.ultralytics_models),
    "vit_pytorch": Suite(other_libraries.vit_pytorch_models),
    "torch_geometric": Suite(other_libraries.geometric_models),
    "pytorchcv": Suite(sampled.pytorchcv_models),
    "braindecode": Suite(sampled.braindecode_models),
    "spandrel": Suite(sampled.spandrel_models),
    "pytorchvideo": Suite(sampled.pytorchvideo_models),
    **{title: Suite(models) for title, models in fields.LIBRARIES.items()},
}
UNSEEN = {title: Suite(models) for title, models in unseen.LIBRARIES.items()}
MOST_WARNED_OR_REFUSED = 0.1


def run_suite(title, suite, names):
    """Print what is not right, then the counts. Returns the count of each verdict."""
    checks, plans = Counter(), Counter()
    for name in names:
        for label, check in suite.checks(name):
            verdict, detail = judge(check)
            checks[label, verdict] += 1
            plans[verdict] += 1
            if verdict is not Verdict.RIGHT:
                print(f"{verdict.name.lower()}: {name}, {label}: {detail}", flush=True)
    print(f"\n| {title}, {len(names)} models | right | warned | refused | wrong |")
    print("|---|---|---|---|---|")
    for label in dict.fromkeys(label for label, _ in checks):
        print(f"| {label} | {' | '.join(str(checks[label, verdict]) for verdict in Verdict)} |")
    print(f"| **plans** | {' | '.join(str(plans[verdict]) for verdict in Verdict)} |\n")
    return plans


def passes(plans):
    warned_or_refused = plans[Verdict.WARNED] + plans[Verdict.REFUSED]
    return not plans[Verdict.WRONG] and warned_or_refused <= MOST_WARNED_OR_REFUSED * plans.total()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    known = SUITES | UNSEEN
    parser.add_argument("libraries", nargs="*", help=f"of {', '.join(known)}, or unseen")
    parser.add_argument("--models", nargs="+", default=[""], help="parts of their names")
    parser.add_argument("--example", action="store_true", help="record the flow from a run")
    options = parser.parse_args(arguments)
    WITH_EXAMPLES.set(options.example)
    titles = [t for given in options.libraries for t in (UNSEEN if given == "unseen" else [given])]
    if unknown := set(titles) - known.keys():
        parser.error(f"no library is called {', '.join(unknown)}")
    plans = Counter()
    for title in titles or SUITES:
        suite = known[title]
        if names := [name for name in suite.names() if any(p in name for p in options.models)]:
            plans += run_suite(title, suite, names)
    if not plans:
        parser.error(f"no model's name contains any of {options.models}")
    print("In all:", ", ".join(f"{plans[verdict]} {verdict.name.lower()}" for verdict in Verdict))
    return 0 if passes(plans) else 1
