"""Reads a folder of PDFs, indexes it, and answers a question with the page that says so.

    galley serve ibm-granite/granite-docling-258M sentence-transformers/all-MiniLM-L6-v2 \
        HuggingFaceTB/SmolLM2-135M-Instruct
    python examples/ask_pdfs.py FOLDER "Who repaired the lanterns?"

No request names a model, since only one of the three is made for each route.
"""

import argparse
import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", type=Path)
parser.add_argument("question")
parser.add_argument("--url", default="http://127.0.0.1:8000")
args = parser.parse_args()
key = os.environ.get("GALLEY_API_KEY")
headers = {"Authorization": f"Bearer {key}"} if key else {}
server = httpx.Client(base_url=args.url, headers=headers, timeout=None)


def post(route, subject, **content):
    try:
        reply = server.post(route, **content)
    except httpx.TransportError as error:
        sys.exit(f"Cannot reach {args.url}: {error}. Is `galley serve` running?")
    if reply.is_error:
        sys.exit(f"{subject}: {reply.json()['error']['message']}")
    return reply.json()


def read(path):
    """Each passage of a PDF, short enough for the embedding model, with its page."""
    passages = []
    for page in post("/v1/ocr", path.name, files={"file": path.read_bytes()})["pages"]:
        place = f"{path.relative_to(args.folder)}, page {page['index'] + 1}"
        if page["finish_reason"] != "stop":
            print(f"{place} may have been misread.", file=sys.stderr)
        passages += [(text, place) for text in textwrap.wrap(page["markdown"], 600)]
    return passages


def embed(texts):
    vectors = []
    for start in range(0, len(texts), 256):
        body = {"input": texts[start : start + 256], "truncate_prompt_tokens": -1}
        vectors += [
            item["embedding"] for item in post("/v1/embeddings", "Index", json=body)["data"]
        ]
    return np.array(vectors)


paths = sorted(path for path in args.folder.rglob("*") if path.suffix.lower() == ".pdf")
with ThreadPoolExecutor(4) as pool:
    passages = [passage for document in pool.map(read, paths) for passage in document]
if not passages:
    sys.exit(f"{args.folder} has no PDF with any text.")

index = embed([text for text, _ in passages])
text, place = passages[np.argmax(index @ embed([args.question])[0])]

prompt = f"{text}\n\nAnswer from the text above, in one sentence: {args.question}"
body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 100}
answer = post("/v1/chat/completions", "Answer", json=body)["choices"][0]["message"]["content"]
print(f"{answer.strip()}\n({place})")
