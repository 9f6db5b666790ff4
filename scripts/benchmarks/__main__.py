"""Runs the benchmarks, and writes results.json and results.png."""

import argparse
import dataclasses
import functools
import gc
import json
from collections.abc import Callable, Iterable
from pathlib import Path

import cupy
import torch

from scripts.benchmarks import (
    applications,
    attention,
    generation,
    helix,
    memory,
    merge,
    quantized,
    sampling,
    server,
    serving,
    startup,
    timing,
    workloads,
)
from scripts.benchmarks.plot import plot
from scripts.benchmarks.results import Result


def main() -> None:
    sections: dict[str, Callable[[], Iterable[Result]]] = {
        "merge": merge.run,
        "attention": attention.run,
        "sampling": sampling.run,
        "workloads": workloads.run,
        "pauses": workloads.pauses,
        **{form: functools.partial(quantized.speed, form) for form in quantized.FORMS},
        "loading": quantized.loading,
        "cuda": lambda: _generation("cuda"),
        "tensorrt": lambda: _generation("tensorrt"),
        "transformers": _transformers,
        "serving": serving.run,
        "applications": lambda: applications.run(flags.vocabulary),
        "server": server.run,
        "memory": memory.run,
        "helix": helix.run,
        "startup": lambda: startup.run(flags.model),
    }
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; default: all")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="for startup: a copy of SmolLM2",
    )
    parser.add_argument(
        "--vocabulary",
        default="HuggingFaceTB/SmolLM3-3B",
        help="for applications: a copy of SmolLM3's tokenizer",
    )
    flags = parser.parse_args()
    for name in set(flags.sections) - sections.keys():
        parser.error(f"no section is called {name}")

    flags.output.mkdir(parents=True, exist_ok=True)
    card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    machine = {"card": card, "copy_bytes_a_second": timing.copy_bandwidth()}
    print(machine)
    results = []
    for name in flags.sections or sections:
        for result in sections[name]():
            print(result, flush=True)
            results.append(result)
        record = {**machine, "results": list(map(dataclasses.asdict, results))}
        (flags.output / "results.json").write_text(json.dumps(record, indent=1))
        gc.collect()
        torch.cuda.empty_cache()
        cupy.get_default_memory_pool().free_all_blocks()
    plot(results, card, flags.output / "results.png")


def _generation(backend: str) -> Iterable[Result]:
    for shape in ("1B", "8B"):
        yield from generation.run(shape, backend)


def _transformers() -> Iterable[Result]:
    from scripts.benchmarks.peers import Transformers  # slow to import

    for shape in ("1B", "8B"):
        yield from Transformers(shape).run()


if __name__ == "__main__":
    main()
