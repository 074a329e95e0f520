"""A small keyword search over pages.jsonl: the query on stdin, a ranked JSON list of paths on stdout."""

import json
import math
import re
import sys
from pathlib import Path

PAGES = [json.loads(line) for line in Path(__file__).with_name("pages.jsonl").read_text().splitlines()]


def words(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"\w+", text.lower())}


def search(query: str) -> list[str]:
    """A word counts for more the fewer pages have it."""
    index = {page["path"]: words(f"{page['title']} {page['text']}") for page in PAGES}
    scores = dict.fromkeys(index, 0.0)
    for word in sorted(words(query)):
        having = [path for path in index if word in index[path]]
        for path in having:
            scores[path] += math.log(len(index) / len(having))
    return sorted((path for path in scores if scores[path]), key=lambda path: -scores[path])[:5]


if __name__ == "__main__":
    print(json.dumps(search(sys.stdin.read())))
