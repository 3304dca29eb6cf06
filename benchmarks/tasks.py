"""Prints prompts of RAG, edits, proofreading and chat: python -m benchmarks.tasks SPEC_BENCH_FILE"""

import json
import sys

from benchmarks import typos, workloads

COUNT = 4

if __name__ == "__main__":
    spec_bench = workloads.by_task(sys.argv[1])
    tasks = {
        "rag": spec_bench["rag"],
        "edits": workloads.edits(COUNT),
        "proofreading": typos.PROMPTS,
        "chat": spec_bench["chat"],
    }
    for task, prompts in tasks.items():
        for prompt in prompts[:COUNT]:
            print(json.dumps({"src": prompt, "task": task}))
