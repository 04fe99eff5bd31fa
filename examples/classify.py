"""Classifies a batch of texts, with every answer held to a schema: python classify.py [MODEL [FILE]]

FILE has one text on each line.
"""

import sys
from collections import Counter
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

import strata_cli

REVIEWS = [
    "Our hotel in Paris was spotless, and the staff could not have been kinder.",
    "The parcel came two weeks late, and the box was crushed.",
    "The soup was cold, and the waiter ignored us all evening.",
    "This kettle boils in a minute and looks great. I love it.",
]
TASK = 'Is the review positive or negative? Answer in JSON, with the key "sentiment".'


class Verdict(BaseModel):
    sentiment: Literal["positive", "negative"]


texts = Path(sys.argv[2]).read_text(encoding="utf-8-sig").splitlines() if len(sys.argv) > 2 else REVIEWS
texts = [text for text in texts if text.strip()]
# The prompts all start alike, so that part is read once.
prompts = [[{"role": "system", "content": TASK}, {"role": "user", "content": text}] for text in texts]

with strata_cli.open_model(sys.argv[1] if len(sys.argv) > 1 else None, max_context=4096, parallel=8) as model:
    replies = model.generate_many(prompts, schema=Verdict, temperature=0, max_tokens=64)

verdicts: list[Verdict] = [reply.parsed for reply in replies]
for text, verdict in zip(texts, verdicts, strict=True):
    print(f"{verdict.sentiment:<10}{text}")
print(dict(Counter(verdict.sentiment for verdict in verdicts)))
