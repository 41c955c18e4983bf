"""Makes a task for a classifier: each line's words, in their order and shuffled.

python examples/shuffled_words.py train.en > order.csv
"""

import csv
import random
import re
import sys
from pathlib import Path

if __name__ == "__main__":
    random.seed(0)
    table = csv.writer(sys.stdout)
    table.writerow(["text", "label"])
    for line in Path(sys.argv[1]).read_text(encoding="utf-8").splitlines():
        # A capital or a full stop would give the order away.
        words = re.findall(r"[\w'-]+", line.lower())
        table.writerow([" ".join(words), "sentence"])
        table.writerow([" ".join(random.sample(words, len(words))), "shuffled"])
