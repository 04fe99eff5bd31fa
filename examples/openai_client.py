"""The OpenAI SDK against `strata serve`: python openai_client.py [URL]"""

import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080"
client = OpenAI(base_url=f"{url}/v1", api_key="none")
question = [{"role": "user", "content": "What is the capital of France?"}]

with client.chat.completions.stream(model="strata", messages=question, temperature=0, stop=["."]) as stream:
    for event in stream:
        if event.type == "content.delta":
            print(event.delta, end="", flush=True)
    print(f"\nfinish reason: {stream.get_final_completion().choices[0].finish_reason}")

city = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 30}},
    "required": ["city"],
    "additionalProperties": False,
}
shape = {"format": {"type": "json_schema", "name": "answer", "schema": city}}
print(client.responses.create(model="strata", input=question, text=shape, temperature=0).output_text)
