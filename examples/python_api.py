"""Strata as a library, with no server: python python_api.py [MODEL]"""

import sys

import strata_cli
from strata_cli import FinishReason

with strata_cli.open_model(sys.argv[1] if len(sys.argv) > 1 else None, max_context=2048) as model:
    prompts = [f"The capital of {country} is" for country in ("France", "Japan", "Peru")]
    for prompt, reply in zip(prompts, model.generate_many(prompts, max_tokens=8, stop=".", temperature=0), strict=True):
        print(f"{prompt}{reply.text} ({reply.finish.reason})")

    with model.stream([{"role": "user", "content": "Name five rivers."}], max_tokens=200, temperature=0) as stream:
        for piece in stream:
            print(piece, end="", flush=True)
            if "3" in piece:
                stream.stop(FinishReason.END_OF_TURN, "two are enough")
    print(f"\n{stream.result().finish}")
