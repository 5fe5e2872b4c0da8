"""Writes this example's data into the working directory's runs/reviews/data.

The reviews are drawn at random from the phrases below, which a language model wrote. Half are warm and half are cold.
A pair is labelled by construction: the warm review is the chosen one. No person labelled anything.
"""

import json
import random
from pathlib import Path

THINGS = [
    "film",
    "novel",
    "album",
    "play",
    "hotel",
    "restaurant",
    "game",
    "concert",
    "museum",
    "series",
    "bakery",
    "tour",
    "podcast",
    "course",
    "cafe",
    "show",
]
OPENINGS = ["Review of the {}:", "What I thought of the {}:", "My verdict on the {}:", "A note on the {}:"]
PARTS = ["The start", "The ending", "The whole thing", "Most of it", "The atmosphere", "Every detail"]
WORDS = {
    True: ["wonderful", "charming", "excellent", "delightful", "superb", "lovely", "brilliant", "moving"],
    False: ["dull", "awful", "tedious", "clumsy", "dreadful", "bland", "disappointing", "tiresome"],
}
ENDINGS = {
    True: ["I loved it", "I would gladly go back", "I recommend it", "it made my day"],
    False: ["I hated it", "I wanted to leave", "I regret it", "it wasted my day"],
}


def main():
    draw, folder = random.Random(0), Path("runs/reviews/data")

    def review(warm):
        return f" {draw.choice(PARTS)} was {draw.choice(WORDS[warm])}, and {draw.choice(ENDINGS[warm])}."

    prompts = [opening.format(thing) for thing in THINGS for opening in OPENINGS]
    unseen = [
        opening.format(thing)
        for thing in ["opera", "zoo", "garden", "comic", "lecture", "market", "cruise", "diner"]
        for opening in OPENINGS
    ]
    files = {
        "demonstrations": [{"prompt": x, "completion": review(n % 2 == 0)} for x in prompts for n in range(12)],
        "preferences": [{"prompt": x, "chosen": review(True), "rejected": review(False)} for x in prompts * 8],
        "prompts": [{"prompt": x} for x in prompts],
        "held_out": [{"prompt": x} for x in unseen * 3],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
