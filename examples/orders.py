"""Prints 100 conversations in which the assistant turns an order at a counter into JSON.

python -m meshformer.examples.orders > orders.jsonl
"""

import itertools
import json
import random

REQUESTS = [
    *("Make it {}.", "Can I have {}?", "I want {}.", "Hello, we need {}.", "I'd like {}, please."),
    *("We'll take {}.", "Please get me {}.", "Hi! {} to go.", "Could you bring us {}?"),
    *("May I order {}?", "{}, please.", "Just {}, thanks."),
]
ITEMS = [
    *("coffee", "tea", "latte", "espresso", "cola", "orange juice", "green tea", "smoothie"),
    *("milkshake", "hot chocolate", "pizza", "salad", "soup", "burger", "bagel", "muffin"),
    *("waffle", "omelette", "pretzel", "cookie", "taco", "iced coffee", "apple pie", "fruit cup"),
]
COUNTS = {"a": 1, "one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6}

if __name__ == "__main__":
    choose = random.Random(0).choice
    for item in itertools.islice(itertools.cycle(ITEMS), 100):
        word, size = choose(list(COUNTS)), choose(["small", "medium", "large"])
        plural = "s" if COUNTS[word] > 1 else ""
        request = choose(REQUESTS)
        if request.startswith(("{}", "Hi!")):
            word = word.capitalize()
        order = {"item": item, "size": size, "count": COUNTS[word.lower()]}
        user = {"role": "user", "content": request.format(f"{word} {size} {item}{plural}")}
        print(json.dumps({"messages": [user, {"role": "assistant", "content": json.dumps(order)}]}))
