"""What sm_90's integer and predicate instructions compute, as far as the kernels' branches depend on them.

Each function takes the modifiers and the values of the sources, and returns a value for each destination. Values are
unsigned, but a negated source is its complement plus one, which may have 33 bits: that is how a subtraction carries.
"""

import operator
import struct

WORD = 2**32 - 1
_RELATIONS = {name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")}
_CONNECTIVES = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


def _signed(value):
    return (value & WORD ^ 2**31) - 2**31


def _typed(modifiers, value):
    return value & WORD if "U32" in modifiers else _signed(value)


def _float(bits):
    return struct.unpack("f", struct.pack("I", bits))[0]


def _bits(number):
    return struct.unpack("I", struct.pack("f", number))


def _move(modifiers, *values):
    return values


def _add(modifiers, *terms):
    total = sum(terms)
    return total, total >> 32 > 0, total >> 32 > 1


def _multiply_add(modifiers, a, b, addend, *rest):
    product = _typed(modifiers, a) * _typed(modifiers, b)
    if "WIDE" not in modifiers and "HI" not in modifiers:
        return (product + addend + sum(rest),)
    high, *carry = rest
    total = product % 2**64 + (high << 32) + addend + sum(carry)
    return (total, total >> 32, total >> 64) if "WIDE" in modifiers else (total >> 32, total >> 64)


def _shift_add(modifiers, low, addend, *rest):
    *rest, carry = rest if "X" in modifiers else (*rest, 0)
    *high, shift = rest
    wide = _signed(low) if "SX32" in modifiers else sum(high) << 32 | low & WORD
    return _add(modifiers, wide << shift >> (32 if "HI" in modifiers else 0) & WORD, addend, carry)


def _funnel_shift(modifiers, low, shift, high):
    shift = shift % 32 if "W" in modifiers else min(shift, 64 if {"U64", "S64"} & {*modifiers} else 32)
    wide = (_signed(high) if {"S32", "S64"} & {*modifiers} else high) << 32 | low
    wide = wide << shift if "L" in modifiers else wide >> shift
    return (wide >> 32 if "HI" in modifiers else wide,)


def _look_up(a, b, c, table):
    result = 0
    for entry in range(8):
        if table >> entry & 1:
            result |= (a if entry & 4 else ~a) & (b if entry & 2 else ~b) & (c if entry & 1 else ~c)
    return result & WORD


def _logic(modifiers, a, b, c, table, alternative):
    result = _look_up(a, b, c, table)
    return bool(result or alternative), result


def _predicate_logic(modifiers, a, b, c, *tables):
    return [table >> (4 * a + 2 * b + c) & 1 for table in tables]


def _compare(modifiers, a, b, other, low_words=False):
    a, b = _typed(modifiers, a), _typed(modifiers, b)
    holds = low_words if "EX" in modifiers and a == b else _RELATIONS[modifiers[0]](a, b)
    connect = _CONNECTIVES[modifiers[-2 if "EX" in modifiers else -1]]
    return connect(holds, other), connect(not holds, other)


def _extreme(modifiers, a, b, least):
    return ((min if least else max)(_typed(modifiers, a), _typed(modifiers, b)),)


def _permute(modifiers, low, selector, high):
    source = (high << 32 | low).to_bytes(8, "little")
    choices = source + bytes(255 * (byte >> 7) for byte in source)  # the second eight spread a byte's sign
    return (int.from_bytes(bytes(choices[selector >> 4 * at & 15] for at in range(4)), "little"),)


def set_bits(mask):
    return [bit for bit in range(7) if mask >> bit & 1]


def _pack_predicates(modifiers, others, mask, *predicates):
    shift = 8 * int(modifiers[0].removeprefix("B")) if modifiers else 0
    packed = sum(value << bit for bit, value in zip(set_bits(mask), predicates, strict=True))
    return (others & ~(mask << shift) | packed << shift,)


# A uniform instruction, such as UIADD3, computes the same as its namesake.
SEMANTICS = {
    **dict.fromkeys(("MOV", "S2R", "S2UR", "CS2R", "R2UR", "LDC"), _move),
    **dict.fromkeys(("IADD3", "VIADD"), _add),
    "IMAD": _multiply_add,
    "LEA": _shift_add,
    "SHF": _funnel_shift,
    "LOP3": _logic,
    "PLOP3": _predicate_logic,
    "ISETP": _compare,
    "SEL": lambda modifiers, a, b, first: (a if first else b,),
    "VIMNMX": _extreme,
    "VIADDMNMX": lambda modifiers, a, b, *rest: _extreme(modifiers, a + b, *rest),
    "PRMT": _permute,
    **dict.fromkeys(("P2R", "P2UR"), _pack_predicates),
    "R2P": lambda modifiers, value, mask, byte: [value >> 8 * byte + bit & 1 for bit in set_bits(mask)],
    # An integer division starts from a float's reciprocal, and then corrects it.
    "I2F": lambda modifiers, value: _bits(_typed(modifiers, value)),
    "MUFU.RCP": lambda modifiers, value: _bits(1 / _float(value)),
    "F2I": lambda modifiers, value: (int(_float(value)),),
}
