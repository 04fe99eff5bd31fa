"""lm-evaluation-harness against `strata serve`: python evaluate.py [URL]

It needs `pip install "lm-eval[api]"`. One task scores choices by log-likelihood; the other generates up to a stop.
"""

import sys

import datasets
import lm_eval
from lm_eval.utils import make_table

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Peru": "Lima", "Kenya": "Nairobi"}


def questions(**_):
    rows = [{"country": country, "city": city, "label": n} for n, (country, city) in enumerate(CAPITALS.items())]
    return {"test": datasets.Dataset.from_list(rows)}


COMMON = {
    "custom_dataset": questions,
    "test_split": "test",
    "doc_to_text": "Q: What is the capital of Spain?\nA: Madrid\nQ: What is the capital of {{country}}?\nA:",
}
TASKS = [
    {
        **COMMON,
        "task": "capitals_by_likelihood",
        "output_type": "multiple_choice",
        "doc_to_choice": list(CAPITALS.values()),
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    {
        **COMMON,
        "task": "capitals_by_generation",
        "output_type": "generate_until",
        "doc_to_target": " {{city}}",
        "generation_kwargs": {"until": ["\n", ",", ".", "Q:"], "max_gen_toks": 16, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
]


def evaluate(url):
    arguments = {"model": "strata", "base_url": f"{url}/v1/completions", "tokenizer_backend": "remote"}
    return lm_eval.simple_evaluate("local-completions", arguments, tasks=TASKS)


if __name__ == "__main__":
    print(make_table(evaluate(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080")))
