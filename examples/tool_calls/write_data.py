"""Writes tools.json, train.jsonl and test.jsonl. The questions are model-written.

The test's questions share neither a wording nor a value with those for training.
"""

import json
import random
from pathlib import Path

# For each tool: its argument, wordings and values. The last 2 and the last 8 are for the test.
TASKS = {
    ("get_weather", "Weather in a city", "city", "string"): (
        "What's the weather in {}?|Is it raining in {}?|{} forecast, please.|How warm is {} today?|"
        "Do I need a coat in {}?|I land in {} soon. Is it sunny?|Tell me if it is snowing in {}.|"
        "Will it be windy in {} tonight?",
        "Paris,Lima,Cairo,New York,Seoul,Dublin,Nairobi,Quito,San Diego,Hanoi,Leeds,Turin,Oslo,"
        "Madrid,Buenos Aires,Kyoto,Accra,Perth,Warsaw,Cape Town",
    ),
    ("set_timer", "Start a timer", "minutes", "integer"): (
        "Set a timer for {} minutes.|Wake me in {} minutes.|{} minute countdown, please.|"
        "The bread needs {} minutes. Time it.|Can you ring in {} minutes?|Give me {} minutes.|"
        "Remind me when {} minutes are up.|I want an alarm {} minutes from now.",
        "2,5,8,10,15,20,32,45,50,64,90,120,3,7,12,25,40,75,18,100",
    ),
}
CHATS = {
    "Hello!": "Hello! How can I help?",
    "What is the capital of Italy?": "Rome.",
    "How many minutes are in an hour?": "Sixty.",
    "Thanks, that is all.": "You are welcome.",
}

tools, train, test = [], [], []
for (name, description, argument, kind), (wordings, values) in TASKS.items():
    schema = {"type": "object", "properties": {argument: {"type": kind}}, "required": [argument]}
    function = {"name": name, "description": description, "parameters": schema}
    tools.append({"type": "function", "function": function})
    wordings = wordings.split("|")
    values = [int(value) if kind == "integer" else value for value in values.split(",")]
    seen = [(wording, value) for wording in wordings[:-2] for value in values[:-8]]
    unseen = [(wording, value) for wording in wordings[-2:] for value in values[-8:]]
    for rows, pairs in (train, random.Random(0).sample(seen, 36)), (test, unseen):
        for wording, value in pairs:
            call = {"type": "function", "function": {"name": name, "arguments": {argument: value}}}
            rows.append((wording.format(value), {"content": "", "tool_calls": [call]}))
train += [(question, {"content": answer}) for question, answer in CHATS.items()] * 2

Path("tools.json").write_text(json.dumps(tools))
for path, rows in ("train.jsonl", train), ("test.jsonl", test):
    with Path(path).open("w") as file:
        for question, reply in rows:
            messages = [{"role": "user", "content": question}, {"role": "assistant", **reply}]
            print(json.dumps({"messages": messages, "tools": tools}), file=file)
