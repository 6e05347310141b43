"""Edits the records of valid programs at random, with the checksum put right, then loads and calls them.

Each must run or raise vkdelegate.Error. For a long run: python tests/fuzz_loader.py --cases 20000 --seed 1
"""

import argparse
import collections
import faulthandler
import json
import random
import warnings

import msgspec
import safetensors.numpy
import torch
import torch.nn.functional as F
from helpers import lower

import vkdelegate
from vkdelegate.runtime import file

STRANGE = [
    0,
    1,
    -1,
    2,
    3,
    7,
    64,
    -64,
    2**31,
    -(2**31),
    2**62,
    0.5,
    1e300,
    "",
    "x",
    "int8",
    "float16",
    None,
    True,
    [],
    {},
]


def resealed(saved, edit):
    record = json.loads(msgspec.json.encode(saved.record))
    edit(record)
    graph = json.dumps(record)
    contents = safetensors.numpy.save(
        dict(saved.weights), {"vkdelegate": "1", "graph": graph, "checksum": file._checksum(graph, saved.weights)}
    )
    return vkdelegate.Program(file.parse(memoryview(contents), "edited.vkd"))


def places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from places(value)


def mutate(record, rng):
    for _ in range(rng.choice([1, 1, 2])):
        found = list(places(record))
        # Numbers are the sizes, offsets and strides, so they get most of the attention.
        holder, key = rng.choice(
            [place for place in found if type(place[0][place[1]]) is int] if rng.random() < 0.7 else found
        )
        other_holder, other_key = rng.choice(found)
        nudged = holder[key] + rng.choice([-1, 1]) if type(holder[key]) is int else None
        holder[key] = json.loads(json.dumps(rng.choice([rng.choice(STRANGE), other_holder[other_key], nudged])))


def seeds():
    kernel, table = torch.randn(8, 8, 3, 3), torch.randn(9, 8)
    functions = [
        (lambda x: F.max_pool2d(F.conv2d(x, kernel, padding=1), 2).mean((2, 3)).lgamma(), [torch.randn(2, 8, 4, 4)]),
        (
            lambda x: torch.cat([x[1:, ::2].T.reshape(-1), F.pad(x, (1, 2)).as_strided((5,), (3,), 2)]).flip(0),
            [torch.randn(4, 6)],
        ),
        (
            lambda at, x: (table[at] @ x).softmax(1).index_put([at[:1] % 2], x[:1]).cumsum(0),
            [torch.tensor([1, 8, 0]), torch.randn(8, 4)],
        ),
    ]
    programs = [(lower(function, *inputs).saved, inputs) for function, inputs in functions]
    inputs = [torch.randn(5, 4)]
    return [
        *programs,
        (
            lower(
                lambda x: (x[1:] + x[:-1]).view(-1, 2).sum(0), *inputs, dynamic=({0: torch.export.Dim.DYNAMIC},)
            ).saved,
            inputs,
        ),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options, outcomes = parser.parse_args(), collections.Counter()
    warnings.simplefilter("ignore")
    faulthandler.enable()
    programs = seeds()
    for case in range(options.cases):
        rng = random.Random(f"{options.seed} {case}")
        saved, inputs = rng.choice(programs)
        faulthandler.dump_traceback_later(60, exit=True)
        try:
            resealed(saved, lambda record, rng=rng: mutate(record, rng)).module()(*inputs)
            outcomes["ran"] += 1
        except vkdelegate.Error as error:
            outcomes[type(error).__name__] += 1
        except Exception as error:
            outcomes["escaped"] += 1
            print(f"case {case}: {error!r}")
    faulthandler.cancel_dump_traceback_later()
    print(dict(outcomes))
    assert outcomes["ran"]
    assert not outcomes["escaped"]


if __name__ == "__main__":
    main()
