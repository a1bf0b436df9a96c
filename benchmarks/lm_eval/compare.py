"""Run lm-evaluation-harness through a float32 cluster and through Transformers, and fail if they disagree."""

import argparse
import json
import os
import sys
from pathlib import Path
from urllib.request import urlopen

METRICS = (("choices", "acc"), ("choices", "acc_norm"), ("opposites", "exact_match"))
LOGLIKELIHOOD_TOLERANCE = 1e-3


def evaluate(backend: str, **arguments: object) -> dict:
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    tasks = TaskManager(include_path=".", include_defaults=False)
    return simple_evaluate(backend, arguments, ["choices", "opposites"], batch_size=8, device="cpu", task_manager=tasks)


def answers(run: dict, task: str) -> list:
    return [answer for sample in run["samples"][task] for answer in sample["filtered_resps"]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000", help="of a cluster up with --dtype float32")
    url = parser.parse_args().url
    # The tasks name their data relative to this folder, and the cluster has already fetched the model.
    os.chdir(Path(__file__).parent)
    os.environ["HF_HUB_OFFLINE"] = "1"
    with urlopen(f"{url}/v1/models") as response:
        model = json.load(response)["data"][0]["id"]
    ours = evaluate("local-completions", model=model, base_url=f"{url}/v1/completions")
    theirs = evaluate("hf", pretrained=model, dtype="float32")

    same = True
    print(f"{'':24}{'cluster':>10}{'Transformers':>14}")
    for task, metric in METRICS:
        mine, reference = (run["results"][task][f"{metric},none"] for run in (ours, theirs))
        print(f"{f'{task} {metric}':24}{mine:10.4f}{reference:14.4f}")
        same &= mine == reference
    gap = max(abs(a[0] - b[0]) for a, b in zip(answers(ours, "choices"), answers(theirs, "choices"), strict=True))
    texts = [a == b for a, b in zip(answers(ours, "opposites"), answers(theirs, "opposites"), strict=True)]
    print(f"largest difference in a log-likelihood: {gap:.1e}")
    print(f"identical generations: {sum(texts)} of {len(texts)}")
    return 0 if same and all(texts) and gap <= LOGLIKELIHOOD_TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
