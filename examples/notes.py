"""Answers a question from a folder of notes, with one server and the OpenAI SDK.

strata pack minilm
strata serve --background
python notes.py [URL] [FOLDER] [QUESTION]
"""

import argparse
import textwrap
from pathlib import Path

import numpy as np
from openai import OpenAI

PASSAGE_CHARACTERS = 480  # in English, well within the 512 tokens that the model takes
PASSAGES_AT_ONCE, PASSAGES_SHOWN = 256, 3

parser = argparse.ArgumentParser()
parser.add_argument("url", nargs="?", default="http://127.0.0.1:8080")
parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parents[1] / "docs")
parser.add_argument("question", nargs="?", default="Which command stops the server?")
arguments = parser.parse_args()
client = OpenAI(base_url=f"{arguments.url}/v1", api_key="none")


def embed(texts: list[str]) -> list[list[float]]:
    return [item.embedding for item in client.embeddings.create(model="minilm", input=texts).data]


notes = sorted(
    path for path in arguments.folder.rglob("*") if path.suffix.lower() in (".md", ".txt") and path.is_file()
)
passages = [
    (path.name, passage)
    for path in notes
    for paragraph in path.read_text(encoding="utf-8", errors="replace").split("\n\n")
    for passage in textwrap.wrap(paragraph, PASSAGE_CHARACTERS)
]
if not passages:
    parser.error(f"{arguments.folder} has no .md or .txt file with text in it")

vectors = []
for start in range(0, len(passages), PASSAGES_AT_ONCE):
    vectors += embed([passage for _, passage in passages[start : start + PASSAGES_AT_ONCE]])
likeness = np.array(vectors) @ embed([arguments.question])[0]  # every vector has length 1, so these are cosines
nearest = [passages[index] for index in np.argsort(-likeness)[:PASSAGES_SHOWN]]

found = "\n\n".join(passage for _, passage in nearest)
prompt = f"Notes:\n{found}\n\nAnswer from the notes. {arguments.question}"
messages = [{"role": "user", "content": prompt}]
reply = client.chat.completions.create(model="strata", messages=messages, temperature=0, max_tokens=200)
print(reply.choices[0].message.content)
print("From:", ", ".join(dict.fromkeys(name for name, _ in nearest)))
