"""The Anthropic SDK against `strata serve`: python anthropic_client.py [URL]"""

import sys

from anthropic import Anthropic

client = Anthropic(base_url=sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080", api_key="none")
question = [{"role": "user", "content": "What is the capital of France?"}]

with client.messages.stream(
    model="strata", messages=question, max_tokens=64, stop_sequences=["."], extra_body={"temperature": 0}
) as stream:
    for text in stream.text_stream:
        print(text, end="", flush=True)
    message = stream.get_final_message()
print(f"\nstop reason: {message.stop_reason} {message.stop_sequence!r}")
