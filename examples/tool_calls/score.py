"""How many questions of test.jsonl get exactly the right call: python score.py MODEL"""

import dataclasses
import json
import sys
from pathlib import Path

import scops

scops.configure_jax()
model = scops.load(sys.argv[1])
if "tools" not in model.tokenizer.template:  # The base model is offered them as the tuned one is.
    template = Path(__file__).with_name("template.jinja").read_text()
    model = dataclasses.replace(model, tokenizer=model.tokenizer.with_template(template))

rows = [json.loads(line) for line in Path("test.jsonl").read_text().splitlines()]
replies = model.complete([row | {"messages": row["messages"][:-1]} for row in rows], max_tokens=48)
right = 0
for row, reply in zip(rows, replies, strict=True):
    question, answer = row["messages"]
    if reply.tool_calls == answer["tool_calls"]:
        right += 1
    else:
        print(f"{question['content']} -> {reply.text!r}")
print(f"{right} of {len(rows)} right")
