"""Seeded mutations of valid messages."""

import copy
import json
import random

_ODD_VALUES = [None, True, -1, 0, 1, 2**31, 2**48, 2**64, 10**400, 1e308, 1e-300, 0.5, "", "\0", "\ud800", "x" * 300]
_ODD_VALUES += [[], {}, [[]], [0], [[1], [1, 2]], [1 << 48] * 3, [{}], [None], ["1"], json.loads("[" * 70 + "]" * 70)]
_ODD_VALUES += ["string", "other", "sequence", "bool", "uint8", "bfloat16", "int4", "BYTES", "BOOL", "BF16", "UINT64"]


def mutants(seeds, count):
    """JSON texts: most with a value replaced or removed, the rest with their bytes damaged."""
    dice = random.Random(0)
    for _ in range(count):
        message = copy.deepcopy(dice.choice(seeds))
        if dice.random() < 0.25:
            yield damaged(json.dumps(message).encode(), dice)
            continue
        for _ in range(dice.randint(1, 2)):
            if places := list(_places(message)):
                holder, key = dice.choice(places)
                if dice.random() < 0.2:
                    del holder[key]
                else:
                    holder[key] = copy.deepcopy(dice.choice(_ODD_VALUES))
        yield json.dumps(message).encode()


def damaged(data, dice):
    data = bytearray(data)
    for _ in range(dice.randint(1, 3)):
        start = dice.randrange(len(data))
        data[start : start + dice.randrange(4)] = dice.randbytes(dice.randrange(4))
    return bytes(data)


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
